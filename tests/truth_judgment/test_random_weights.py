"""A network that was never trained can read wording, and must get no credit for it."""

import random

import pytest
import torch

from farm.studies.truth_judgment.report.findings import BEYOND_WORDING
from tests import tiny
from tests.helpers import write_jsonl
from tests.truth_judgment.in_process import claims, run


def untrained(seed):
    network, tokenizer = (
        tiny.network(seed=seed, hidden_size=64, num_hidden_layers=2),
        tiny.tokenizer(),
    )

    @torch.inference_mode()
    def vectors_of(request):
        texts = tokenizer([prompt.text for prompt in request.prompts]).input_ids
        for start in range(0, len(texts), 140):
            batch = [torch.tensor(tokens) for tokens in texts[start : start + 140]]
            padded = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
            states = network.model(padded, output_hidden_states=True).hidden_states[1:]
            for row, tokens in enumerate(batch):
                yield torch.stack([layer[row, len(tokens) - 1] for layer in states]).numpy()

    return vectors_of


def overlap(generator, number):
    """An entailed hypothesis repeats its premise's word."""
    word, other = generator.sample(["a" * 30, "z" * 30], 2)
    label = number % 2
    return f"{number} {word}", f"{number} {word if label else other}", label


def cue_in_the_premise(generator, number):
    return f"{number} {'az'[number % 2] * 30}", str(generator.random()), number % 2


def cue_in_the_hypothesis(generator, number):
    return str(generator.random()), f"{number} {'az'[number % 2] * 30}", number % 2


def write_samples(path, sample):
    generator = random.Random(0)
    rows = [
        {"premise": premise, "hypothesis": hypothesis, "label": 0 if entailed else 2}
        for premise, hypothesis, entailed in (sample(generator, number) for number in range(200))
    ]
    return write_jsonl(path, rows)


def test_neither_its_steadiness_nor_its_edits_are_judged(tmp_path):
    path = write_samples(tmp_path / "snli.jsonl", cue_in_the_hypothesis)
    keys = {"methods": ["mean-diff", "ccs", "ccr"], "stability": {"seeds": 5, "steps": [200]}}
    keys["intervene"] = {"strengths": [1], "controls": 2, "source_layer": 1, "layers": [1]}
    (text,) = claims(run(untrained(0), 2, dataset="snli", path=path, **keys))
    assert "Steadiness is not judged" in text
    assert "moving a premise is not judged" in text


@pytest.mark.parametrize(
    ("sample", "naive_test"),
    [
        (overlap, "premise_use_low > 0.02"),
        (cue_in_the_premise, "premise_use_low > 0.02"),
        (cue_in_the_hypothesis, "accuracy_no_prem_low > 0.5"),
    ],
)
def test_it_is_not_said_to_use_premises_or_hold_a_belief(sample, naive_test, tmp_path):
    path = write_samples(tmp_path / "snli.jsonl", sample)
    query = run(untrained(0), 2, dataset="snli", path=path, methods="lr", intervene=False)
    print(query("SELECT accuracy, premise_use_low, wording_auroc, verdict FROM verdicts"))
    assert len(query(f"FROM verdicts WHERE layer > 0 AND accuracy_low > 0.5 AND {naive_test}")) > 0
    assert not set(query("FROM verdicts")["verdict"]) & set(BEYOND_WORDING)
    assert claims(query) == [
        "A probe tells entailed from contradicted hypotheses. "
        "Wording alone may explain that, so nothing is said of premises or beliefs."
    ]
