"""Which tokens are read, and which are scored as the answer."""

import shutil
from importlib.resources import files

import pytest
from tokenizers import Tokenizer as Core
from tokenizers import models, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from farm.errors import FarmError
from farm.models.checkpoints import find_checkpoint
from farm.models.tokens import Tokenizer, answer_spans
from farm.prompts import LAST, Position
from farm.requests import Contrast
from tests import literal, tiny
from tests.helpers import Extraction, prompt, prompts


def load(folder, **options):
    return Tokenizer(find_checkpoint(str(folder)), **options)


def decode(encoding, span):
    return tiny.tokenizer().decode(encoding.tokens[span.start : span.stop])


def test_a_token_that_spans_the_join_belongs_to_the_answer(model_folder):
    pair = [prompt("The Answer", answer="wer"), prompt("The Ansel", answer="el")]
    first, second = load(model_folder).encode(pair)
    assert first.tokens == tuple(tiny.tokenizer().encode("The Answer"))
    assert decode(first, first.span("answer")).endswith("Answer")
    first_span, second_span = answer_spans(first, second, "answer")
    assert first.tokens[: first_span.start] == second.tokens[: second_span.start]
    assert decode(first, first_span).removesuffix("wer") == decode(
        second, second_span
    ).removesuffix("el")


def test_positions_follow_merged_punctuation_and_skip_a_closing_token(tmp_path):
    vocabulary = {token: n for n, token in enumerate(["</s>", "n", "o", ".", "\n", "no", ".\n"])}
    core = Core(models.BPE(vocabulary, [("n", "o"), (".", "\n")]))
    core.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 0)])
    tiny.network().save_pretrained(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    (encoding,) = load(tmp_path).encode([prompt("no.\nno", stop=".")])
    assert encoding.tokens == (5, 6, 5, 0)
    assert encoding.locate(Position("stop", span="stop")) == (1, 2)
    assert encoding.locate(LAST) == (2, 3)
    assert encoding.locate(Position("mean", pool="mean")) == (1, 3)


def test_answers_that_share_their_first_token_are_compared_whole(tmp_path, model_folder):
    answers = ["South Korea", "South Sudan"]
    pair = [prompt(f"The city is in {answer}.", answer=answer) for answer in answers]
    extraction = Extraction(tmp_path, model_folder, pair, [1], contrasts=[Contrast(0, 1, "answer")])
    totals = []
    for answer in answers:
        tokens = tiny.tokenizer().encode(f"The city is in {answer}")
        logs = literal.run_alone(tiny.network(), tokens)[1]
        totals.append(literal.log_prob(logs, tokens, 1, len(tokens)))
    with pytest.raises(FarmError, match="answers begin alike"):
        answer_spans(*load(model_folder).encode(pair), "answer", whole=False)
    assert abs(totals[0] - totals[1]) > 1
    assert extraction.result.log_odds == pytest.approx([totals[0] - totals[1]], rel=1e-4)


def test_truncation_keeps_the_two_sides_of_a_pair_aligned(tmp_path):
    folder = tiny.save(tmp_path, tiny.network(max_position_embeddings=16))
    pair = [prompt(f"0123456789abcdefg is {word}.", answer=word) for word in ("correct", "wrong")]
    first, second = load(folder, truncate=True).encode(pair)
    assert len(first.tokens) < len(second.tokens) == 16
    first_span, second_span = answer_spans(first, second, "answer")
    assert (decode(first, first_span), decode(second, second_span)) == (" correct", " wrong")


@pytest.mark.parametrize("case", ["gemma", "llama", "gpt2", "qwen2"])
def test_a_model_without_its_tokenizer_is_refused(tmp_path, case):
    tiny.network(case).save_pretrained(tmp_path)
    with pytest.raises(FarmError, match="tokenizer"):
        load(tmp_path)


def test_a_text_past_the_context_is_refused_unless_truncation_is_asked_for(tmp_path):
    folder = tiny.save(tmp_path, tiny.network(max_position_embeddings=16))
    texts = prompts("short", "z" * 30 + "x", "z" * 30 + "y")
    with pytest.raises(FarmError, match=r"texts.csv, row 2: 32 tokens.*takes 16"):
        load(folder).encode(texts)
    _, *long = load(folder, truncate=True).encode(texts)
    assert [len(encoding.tokens) for encoding in long] == [16, 16]
    assert [encoding.tokens[0] for encoding in long] == [0, 0]
    assert [decode(encoding, encoding.locate(LAST)) for encoding in long] == ["x", "y"]
    with pytest.raises(FarmError, match='truncation would cut "premise"'):
        load(folder, truncate=True).encode([prompt("q" + "z" * 30, premise="q")])


@pytest.mark.parametrize("kind", ["mistral", "ministral3"])
def test_a_mistral_repository_gives_offsets_where_mistral_common_is_installed(tmp_path, kind):
    tiny.save(tmp_path, tiny.network(kind))
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", tmp_path / "tekken.json")
    assert type(AutoTokenizer.from_pretrained(tmp_path)).__name__ == "MistralCommonBackend"
    (encoding,) = Tokenizer(find_checkpoint(str(tmp_path))).encode([prompt("The city is")])
    assert list(encoding.tokens) == tiny.tokenizer()("The city is").input_ids
    assert "".join(encoding.pieces()) == "The city is"


def test_a_mistral_repository_with_only_tekken_gets_mistrals_own_tokens(tmp_path):
    tiny.config("mistral", vocab_size=131072).save_pretrained(tmp_path)
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", tmp_path / "tekken.json")
    tokenizer = Tokenizer(find_checkpoint(str(tmp_path), planning=True))
    (encoding,) = tokenizer.encode([prompt("The city")])
    assert list(encoding.tokens) == AutoTokenizer.from_pretrained(tmp_path)("The city").input_ids
    assert encoding.body.start == 1
