"""The table `token_errors`: the worst errors of probes that read every token."""

from collections.abc import Iterator

import numpy as np

from farm.stats.evaluator import Evaluator, Row
from farm.stats.layers import LayerResult
from farm.studies.classify.readings import Reading, Readings

MOST_TOKENS = 400


def token_errors(
    evaluator: Evaluator, result: LayerResult, readings: Readings, reading: Reading
) -> Iterator[Row]:
    """Of a long row, it keeps the stretch around the token with the highest score."""
    probe_id = evaluator.naming(result.name, result.layer)["probe_id"]
    for row, (score, scores) in result.token_scores.items():
        tokens = readings.tokens(reading, row, scores)
        peak = int(np.nanargmax(np.array([value for _, value in tokens], float)))
        start = max(0, min(peak - MOST_TOKENS // 2, len(tokens) - MOST_TOKENS))
        cut: list[tuple[str, float | None]] = [("…", None)]
        shown = cut * (start > 0) + tokens[start:][:MOST_TOKENS]
        shown += cut * (start + MOST_TOKENS < len(tokens))
        yield evaluator.rows.frame.select("dataset", "example_id", "label").row(row, named=True) | {
            "probe_id": probe_id,
            "score": score,
            "tokens": [text for text, _ in shown],
            "token_scores": [value for _, value in shown],
        }
