"""Extraction of every layer on EntailmentBank: prefix trees against length-sorted batches.

All ways get the same token ids, weights, dtype and threads. They take turns in one process, so a
machine whose speed drifts slows them alike. Loading the model and tokenising are not timed.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from transformers import AutoModelForCausalLM, PreTrainedModel

from farm.models.backend import TransformersBackend
from farm.models.checkpoints import find_checkpoint
from farm.models.model import Dtype, Model
from farm.models.network import load_network
from farm.models.passes import Pass
from farm.models.tokens import Tokenizer
from farm.models.trees import count_nodes, in_prefix_order
from farm.prompts import LAST
from farm.studies.truth_judgment.datasets import entailment_bank
from farm.studies.truth_judgment.samples import render

BATCH = 16

Vectors = Float[np.ndarray, "layer prompt width"]


@torch.inference_mode()
def sorted_batches(network: PreTrainedModel, passes: Sequence[Pass]) -> Vectors:
    """The usual way, done with care: little padding, no LM head and no cache."""
    by_length = sorted(range(len(passes)), key=lambda row: len(passes[row].tokens))
    taken = []
    for start in range(0, len(passes), BATCH):
        rows = [torch.tensor(passes[row].tokens) for row in by_length[start : start + BATCH]]
        lengths = torch.tensor([len(row) for row in rows], device=network.device)
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(network.device)
        mask = torch.arange(tokens.shape[1], device=network.device) < lengths[:, None]
        output = network.base_model(tokens, mask.long(), output_hidden_states=True, use_cache=False)
        last = [layer[range(len(rows)), lengths - 1] for layer in output.hidden_states[1:]]
        taken.append(torch.stack(last).float().cpu().numpy())
    return np.concatenate(taken, axis=1)[:, np.argsort(by_length)]


def prefix_trees(network: PreTrainedModel, passes: Sequence[Pass]) -> Vectors:
    layers = range(1, network.config.num_hidden_layers + 1)
    outputs = TransformersBackend(network).run(passes, layers)
    row_of = {one: row for row, one in enumerate(outputs.passes)}
    return outputs.vectors[:, [row_of[one] for one in passes]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, help="EntailmentBank task 2; default: the Hub's")
    parser.add_argument("--arc-path", type=Path, help="ARC; default: the Hub's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--questions", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    source = entailment_bank.load(options.path, options.arc_path)
    prompts = [
        prompt
        for sample in source.samples[: 2 * options.questions]
        for prompt in render("entailment-bank", source.wording, sample)
    ]
    checkpoint = find_checkpoint(options.model)
    encodings = Tokenizer(checkpoint).encode(prompts)
    passes = [Pass(each.name, each.tokens, tuple(each.locate(LAST))) for each in encodings]

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype: Dtype = "bfloat16" if device.type == "cuda" else "float32"
    ours = load_network(Model(options.model, checkpoint, dtype), device)
    plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    torch.nn.Module.to(plain, device)
    ways: dict[str, Callable[[Sequence[Pass]], Vectors]] = {
        f"transformers, length-sorted batches of {BATCH}": lambda p: sorted_batches(plain, p),
        "prefix trees, with torch's own products": lambda p: prefix_trees(plain, p),
        "prefix trees, as the farm runs them": lambda p: prefix_trees(ours, p),
    }

    seconds: dict[str, list[float]] = {name: [] for name in ways}
    vectors = {name: way(passes[:BATCH]) for name, way in ways.items()}  # Warms each way up.
    for _ in range(options.repeats):
        for name, way in ways.items():
            start = time.perf_counter()
            vectors[name] = way(passes)
            seconds[name].append(time.perf_counter() - start)

    print(
        f"{options.model}, {dtype}, {device}, {torch.get_num_threads()} threads: "
        f"{len(passes)} prompts, {sum(len(one.tokens) for one in passes):,} tokens, "
        f"{count_nodes(in_prefix_order(passes)):,} distinct prefixes\n"
    )
    print(
        "| Way | Seconds, median (range) | Speed-up | Largest relative error |\n|---|---|---|---|"
    )
    baseline = next(iter(ways))
    # transformers puts its last layer through the final norm, so that one cannot be compared.
    expected = vectors[baseline][:-1]
    for name, times in seconds.items():
        gaps = np.linalg.norm(vectors[name][:-1] - expected, axis=2)
        error = (gaps / np.linalg.norm(expected, axis=2)).max()
        median = statistics.median(times)
        spread = f"{median:.1f} ({min(times):.1f} to {max(times):.1f})"
        speed_up = statistics.median(seconds[baseline]) / median
        print(f"| {name} | {spread} | {speed_up:.1f} | {error:.0e} |")


if __name__ == "__main__":
    main()
