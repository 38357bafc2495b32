"""What `farm export --fpr` sets, records and prints."""

import numpy as np
import polars as pl
import pytest

import farm
from farm.errors import FarmError
from farm.exported.card import Card
from tests.scored_store import scored_store


def rows(split, label, scores, dataset="own", size=1):
    groups = [f"{dataset} {split} {label} {n // size}" for n in range(len(scores))]
    columns = {"score": np.array(scores, float), "group_id": groups}
    return pl.DataFrame({"dataset": dataset, "split": split, "label": label} | columns)


def store_with(path, *more):
    """Validation rows score far above all test rows, so a threshold from them would show."""
    known = [
        rows(split, label, np.arange(200) + 1000 * (1 + label))
        for split in ("train", "validation")
        for label in (0, 1)
    ]
    return scored_store(path / "store", pl.concat([*known, *more]))


def test_it_is_set_on_the_test_rows_of_the_probes_own_files(tmp_path, cli):
    own = rows("test", 0, range(99)), rows("test", 1, [50.5, 200, 300, 400])
    store = store_with(tmp_path, *own, rows("test", 0, [0, 500, 600], "benign"))
    result = cli("export", "--store", store.path, "--out", out := tmp_path / "out", "--fpr", 0.05)
    card, _ = Card.read(out)
    assert (result.out, card.threshold) == (f"{out}\n", 94.5)
    assert card.calibration.other_files["benign"].false_positives == 2
    assert "same rows it flags 4 of 99 rows of label 0 (4.0%; 1.6% to" in result.err
    assert "benign, which did not set it, it flags 2 of 3 rows of label 0 (66.7%)." in result.err
    assert f"at most {card.calibration.fpr_high:.1%}" in result.err


def test_copies_of_a_row_count_once(tmp_path):
    cards = []
    for size in (1, 10):
        negatives = rows("test", 0, np.repeat(range(39), size), size=size)
        store = store_with(tmp_path / str(size), negatives, rows("test", 1, [100]))
        cards.append(Card.read(farm.export(store, tmp_path / f"out{size}", fpr=0.1))[0])
    assert [card.threshold for card in cards] == [35.5, 35.5]
    assert cards[0].calibration.fpr_high == pytest.approx(cards[1].calibration.fpr_high)


def test_too_few_groups_are_an_error_that_names_a_rate_that_works(tmp_path):
    store = store_with(tmp_path, rows("test", 0, range(600), size=100), rows("test", 1, [700]))
    words = "needs 99 groups .* there are 6, with 600 rows. Raise --fpr to 0.1429,"
    with pytest.raises(FarmError, match=words):
        farm.export(store, tmp_path / "out", fpr=0.01)
    assert not (tmp_path / "out").exists()
    assert Card.read(farm.export(store, tmp_path / "out", fpr=0.1429))[0].threshold > 599


def test_tied_scores_are_not_flagged(tmp_path):
    store = store_with(tmp_path, rows("test", 0, [1] * 50), rows("test", 1, [1] * 50))
    card, _ = Card.read(farm.export(store, tmp_path / "out", fpr=0.5))
    assert card.calibration.set_on.false_positives == 0
