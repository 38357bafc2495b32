"""The metrics. Each takes resamples, log-odds and labels, and gives a value for every resample."""

from collections.abc import Callable, Mapping

from farm.stats.bootstrap import Bootstrap, Draws, Mask, Values

METRICS: Mapping[str, Callable[[Bootstrap, Values, Mask], Draws]] = {
    "auroc": Bootstrap.auroc,
    "accuracy": lambda bootstrap, scores, labels: bootstrap.mean((scores > 0) == labels),
    "recall_at_1pct_fpr": lambda bootstrap, scores, labels: bootstrap.recall(scores, labels, 0.01),
}
