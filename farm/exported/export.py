"""Picks a probe from a store, and writes it out."""

import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from farm.errors import ChoiceError, FarmError
from farm.exported.card import FORMAT, Card, ModelCard
from farm.exported.threshold import set_threshold
from farm.store import Store
from farm.util.folders import new_folder

_PROBES = """
    SELECT probe_id, sweep, run, study, model, method, trained_on, position, layer, value AS auroc
    FROM metrics SEMI JOIN prompt_formats USING (probe_id)
    WHERE split = 'validation' AND metric = 'auroc' AND value IS NOT NULL AND (chosen OR ?)
    ORDER BY run, study, model, method, trained_on, position, layer"""
_DETAILS = """
    SELECT p.*, m.base_model, m.revision, m.commit, m.dtype, m.truncate, m.width,
        m.finetune_source, m.finetune_commit, f.form, f.answer_template, f.answers
    FROM probes p JOIN models m USING (run, model) JOIN prompt_formats f USING (probe_id)
    WHERE probe_id = ? ORDER BY f.dataset"""
# In a fixed order, or the card's sums would round differently from one export to the next.
_SCORES = """
    SELECT s.dataset, split, label, score, group_id,
        s.dataset IN (SELECT dataset FROM prompt_formats WHERE probe_id = $1) AS is_own
    FROM scores s
    JOIN (SELECT DISTINCT run, study, dataset, example_id, group_id FROM prompts)
        USING (run, study, dataset, example_id)
    WHERE probe_id = $1 ORDER BY s.dataset, example_id"""
_TEST_METRICS = """
    SELECT metric, value FROM metrics
    WHERE probe_id = ? AND split = 'test' AND tested_on = trained_on ORDER BY metric"""


def export(
    store: Store,
    out: str | Path,
    *,
    fpr: float | None = None,
    probe_id: str | None = None,
    sweep: str | None = None,
    run: str | None = None,
    study: str | None = None,
    model: str | None = None,
    method: str | None = None,
    trained_on: str | None = None,
    position: str | None = None,
    layer: int | None = None,
) -> Path:
    """Writes the probe that was chosen on validation rows to the new folder `out`, and returns it.

    `fpr` adds a threshold that is set on test rows, so that the false-positive rate on new rows is
    on average at most `fpr`. The card's `calibration` says what it flags. The other keywords must
    narrow the probes down to one. A `probe_id` or a `layer` need not be a chosen one.
    """
    filters = {key: value for key, value in locals().items() if key not in ("store", "out", "fpr")}
    probe_id = _pick(store, {name: value for name, value in filters.items() if value is not None})
    details = store.sql(_DETAILS, [probe_id])
    row, forms = details.row(0, named=True), [*map(json.loads, details["form"])]
    if len({form["source" if form["kind"] == "template" else "kind"] for form in forms}) > 1:
        raise FarmError(
            f"The files of {row['trained_on']} are worded by different templates, and a probe can "
            "carry only one. Choose one file with --trained-on."
        )
    scores = store.sql(_SCORES, [probe_id])
    train = scores.filter(is_own=True, split="train")
    false, true = (train.filter(label=n)["score"].to_numpy().mean() for n in (0, 1))
    threshold, calibration = (None, None) if fpr is None else set_threshold(scores, fpr)
    same = ("probe_id", "method", "trained_on", "layer", "position", "answers", "combine")
    card = Card(
        format=FORMAT,
        **{key: row[key] for key in (*same, "bias", "neg_bias", "scale")},
        model=ModelCard(
            name=row["base_model"],
            adapter=row["finetune_source"],
            adapter_commit=row["finetune_commit"],
            **{key: row[key] for key in ("revision", "commit", "dtype", "truncate", "width")},
        ),
        form=forms[0],
        answer_template=row["answer_template"] if row["neg_direction"] else None,
        label_gap=true - false,
        fpr=fpr,
        threshold=threshold,
        calibration=calibration,
        test_metrics=dict(store.sql(_TEST_METRICS, [probe_id]).rows()) | _balanced(scores),
    )
    names = [name for name in ("direction", "neg_direction") if row[name]]
    folder = new_folder(out)
    card.write(folder, {name: np.array(row[name], np.float32) for name in names})
    return folder


def _balanced(scores: pl.DataFrame) -> dict[str, float]:
    """Measures what plain accuracy hides when a label is rare."""
    tested = scores.filter(is_own=True, split="test")
    right = tested.group_by("label").agg(((pl.col("score") > 0) == (pl.col("label") == 1)).mean())
    return {"balanced_accuracy": right["score"].to_numpy().mean()} if len(right) == 2 else {}


def _pick(store: Store, filters: dict[str, Any]) -> str:
    probes = store.sql(_PROBES, ["probe_id" in filters or "layer" in filters])
    if probes.is_empty():
        raise FarmError(f"{store.path} has no probe that can be exported. Run `farm probe` first.")
    for name, value in filters.items():
        present = probes[name].unique(maintain_order=True).to_list()
        if value not in present:
            listed = ", ".join(map(str, present[:12]))
            raise FarmError(
                f'No probe that can be exported has {name} "{value}". Some have {listed}.'
            )
        probes = probes.filter(pl.col(name) == value)
    if len(probes) > 1:
        differing = [name for name in probes.columns[1:-2] if probes[name].n_unique() > 1]
        if probes["run"].n_unique() == probes["sweep"].n_unique():
            differing = [name for name in differing if name != "run"]
        choices = [
            " ".join(f"--{name.replace('_', '-')} {shlex.quote(row[name])}" for name in differing)
            + f"  (--probe {row['probe_id']}: layer {row['layer']}, "
            f"validation AUROC {row['auroc']:.3f})"
            for row in probes.to_dicts()
        ]
        raise ChoiceError(f"{len(probes)} probes match. Choose one with:", choices)
    return str(probes["probe_id"].item())
