"""Picks a probe from a store, and writes it out."""

import json
import shlex
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from safetensors.numpy import save

from farm.errors import ChoiceError, FarmError
from farm.exported.card import CARD, FORMAT, WEIGHTS, Card, ModelCard, Weights
from farm.exported.threshold import set_threshold
from farm.store import Store
from farm.store.storage import Storage
from farm.util.folders import new_folder

_FILTERS = (
    "probe_id",
    "sweep",
    "run",
    "study",
    "model",
    "method",
    "trained_on",
    "position",
    "layer",
)
_PROBES = """
    SELECT probe_id, sweep, run, study, model, method, trained_on, position, layer, value AS auroc
    FROM metrics SEMI JOIN prompt_formats USING (probe_id)
    WHERE split = 'validation' AND metric = 'auroc' AND value IS NOT NULL AND (chosen OR ?)
    ORDER BY run, study, model, method, trained_on, position, layer"""
_DETAILS = """
    SELECT p.*, m.base_model, m.revision, m.commit, m.dtype, m.truncate, m.width, m.layers,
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
_KNOWN = """
    SELECT text, split, group_id, label, label_column, extra->>label_column AS label_cell,
        dataset IN (SELECT dataset FROM prompt_formats WHERE probe_id = $1) AS is_own
    FROM prompts SEMI JOIN (FROM probes WHERE probe_id = $1) USING (run, study)
    LEFT JOIN files USING (run, study, dataset)
    WHERE side = 'single' ORDER BY dataset, example_id"""
_TEST_METRICS = """
    SELECT metric, value FROM metrics
    WHERE probe_id = ? AND split = 'test' AND tested_on = trained_on ORDER BY metric"""


def export(
    store: Store,
    out: str | Path,
    *,
    fpr: float | None = None,
    calibrate: str | Path | None = None,
    column: str | None = None,
    truncate: bool = False,
    trust_remote_code: bool = False,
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

    `fpr` adds a threshold whose false-positive rate on new rows is on average at most `fpr`. It is
    set on test rows, or on the file `calibrate`, whose rows are all negative; `fpr` is then 0.01 by
    default. `column`, `truncate` and `trust_remote_code` are as for scoring that file. The card's
    `calibration` says what the threshold flags. The other keywords must narrow the probes down to
    one. A `probe_id` or a `layer` need not be a chosen one.
    """
    filters = {key: value for key, value in locals().items() if key in _FILTERS}
    folder = new_folder(out)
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
    same = ("probe_id", "method", "trained_on", "layer", "position", "answers", "combine")
    card = Card(
        format=FORMAT,
        **{key: row[key] for key in (*same, "bias", "scale", "window_size")},
        neg_bias=row["neg_bias"] or 0,
        model=ModelCard(
            name=row["base_model"],
            adapter=row["finetune_source"],
            adapter_commit=row["finetune_commit"],
            **{
                key: row[key]
                for key in ("revision", "commit", "dtype", "truncate", "width", "layers")
            },
        ),
        form=forms[0],
        answer_template=row["answer_template"] if row["neg_direction"] else None,
        label_gap=true - false,
        fpr=None,
        threshold=None,
        test_metrics=dict(store.sql(_TEST_METRICS, [probe_id]).rows()) | _balanced(scores),
    )
    weights = {n: np.array(row[n], np.float32) for n in ("direction", "neg_direction") if row[n]}
    for tensor in row["tensors"] or ():
        weights[tensor["name"]] = np.array(tensor["data"], np.float32).reshape(tensor["shape"])
    benign = None
    if calibrate is not None:
        # These need torch.
        from farm.exported.benign import score_benign
        from farm.exported.probe import Probe

        probe, fpr = (
            Probe(card, weights, None, trust_remote_code, truncate),
            0.01 if fpr is None else fpr,
        )
        benign = score_benign(probe, str(calibrate), column, store.sql(_KNOWN, [probe_id]), fpr)
    if fpr is not None:
        threshold, calibration = set_threshold(scores, fpr, benign)
        update = {"fpr": fpr, "threshold": threshold, "calibration": calibration}
        card = card.model_copy(update=update)
    write_probe(new_folder(folder), card, weights)
    return folder


def write_probe(folder: Path, card: Card, weights: Weights) -> None:
    Storage(folder).write_bytes(WEIGHTS, data := save(dict(weights)))
    card = card.model_copy(update={"weights_sha256": sha256(data).hexdigest()})
    Storage(folder).write_bytes(CARD, card.model_dump_json(indent=2).encode() + b"\n")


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
