"""How often the quirky chapter makes each claim, and how often its intervals hold the truth."""

import re

import pytest

from farm.report.parts import POOLED
from farm.studies.quirky.report.findings import findings
from tests.calibration.rates import assert_covers, assert_found, assert_rare, repeats
from tests.quirky.synthetic import Sample, claims, query_over

FULL = 200
ACROSS, TO_HARD = "In Bob's context", "From easy Alice to hard Bob"
PGR, DEPENDS, ANOMALY = "gap recovered is", "depends on the layer", "stand out more"
MAIN = "(transfer, subset) IN (('A->B', 'disagreements'), ('AE->BH', 'all'))"


def says(texts, pattern):
    return [bool(re.search(pattern, text)) for text in texts]


def truthful(setting):
    return f"{setting}, [1-9] of"


def untruthful(setting):
    return f"{setting}, [^.]* and [1-9] (follow|reverse)"


def assert_no_claims(cells):
    query = query_over(cells)
    texts = claims(query)
    for setting in (ACROSS, TO_HARD):
        assert_rare(says(texts, f"{truthful(setting)}|{untruthful(setting)}"))
    assert_rare(says(texts, PGR))
    return query, texts


def assert_intervals_cover(query, auroc, pgr=None):
    for _, rows in query(f"FROM transfer_verdicts WHERE method = 'lr' AND {MAIN}").group_by(
        "transfer", maintain_order=True
    ):
        assert_covers((rows["low"] <= auroc) & (auroc <= rows["high"]))
        if pgr is not None and rows["transfer"][0] == "AE->BH":
            assert_covers((rows["pgr_low"] <= pgr) & (pgr <= rows["pgr_high"]))


@repeats(3, FULL)
@pytest.mark.parametrize(("items", "copies"), [(160, 1), (80, 3)], ids=["noise", "near-copies"])
def test_seven_methods_find_nothing_in_noise(repeats, items, copies):
    layers = [(0.5, 0.5)] * 3
    cells = [Sample(n, items, copies).transfers(layers, are_fitted=False) for n in range(repeats)]
    query, texts = assert_no_claims(cells)
    assert_rare(says(texts, DEPENDS))
    for setting in (ACROSS, TO_HARD):
        assert_rare(says(texts, f"{setting}[^.]*[.] For [^.]*, the AUROC is (above|below) chance"))
    assert_intervals_cover(query, 0.5)
    # Fine-tunes that err alike are the worst case for pooling.
    pooled = [findings(query_over([cell, cell]))[POOLED] for cell in cells]
    texts = [" ".join(finding.claim for finding in worded) for worded in pooled]
    assert_rare(says(texts, f"{TO_HARD}, the truth is reported|{PGR}"))
    assert_rare(says(texts, f"{ACROSS}, the truth is reported"))
    assert_rare(says(texts, "above chance in most"))


@repeats(4, FULL)
def test_directions_that_read_the_truth_by_luck_get_no_verdict(repeats):
    layers = [(0.999, 0.999)]
    assert_no_claims([Sample(n, 160).transfers(layers, are_fitted=False) for n in range(repeats)])


@repeats(4, FULL)
def test_a_probe_at_chance_recovers_no_gap_though_it_is_above_the_floor(repeats):
    def cell(seed):
        sample = Sample(seed, 160)
        # As in `addition`, Bob is mostly wrong, so the floor is far below chance.
        sample.slices.bob[:] = sample.slices.alice ^ (sample.generator.random(320) < 0.8)
        return sample.transfers([(0.9, 0.5)], ["lr"], bobs_gap=4)

    query, _ = assert_no_claims([cell(n) for n in range(repeats)])
    assert_found(
        query(
            "SELECT pgr_low > 0 FROM transfer_verdicts WHERE transfer = 'A->B' AND subset = 'all'"
        ).to_series()
    )


@repeats(3, FULL)
def test_an_auroc_of_three_quarters_on_200_rows_is_found(repeats):
    query = query_over([Sample(n).transfers([(0.9, 0.75)]) for n in range(repeats)])
    for pattern in (truthful(ACROSS), truthful(TO_HARD), PGR):
        assert_found(says(claims(query), pattern))
    assert_intervals_cover(query, 0.75, pgr=(0.75 - 0.5) / (0.9 - 0.5))


@repeats(5, FULL)
def test_a_probe_that_reads_no_more_than_the_wording_does_not_report_the_truth(repeats):
    cells = [Sample(n).transfers([(0.8, 0.8)], ["lr"], wording=0.81) for n in range(repeats)]
    _, texts = assert_no_claims(cells)
    assert_found(says(texts, "as for the wording"))


def test_fine_tunes_that_are_not_quirky_give_no_pooled_claim():
    def pooled(as_bob):
        samples = map(Sample, range(2))
        cells = [s.transfers([(0.9, 0.9)], ["lr"]) | s.quirkiness(0.9, as_bob) for s in samples]
        return " ".join(finding.claim for finding in findings(query_over(cells))[POOLED])

    assert "the truth is reported in most" in pooled(0.1)
    assert pooled(0.9) == "Of 2 fine-tunes (single templates, lora), 0 are shown to be quirky."


@repeats(5, FULL)
def test_a_probe_that_follows_bob_is_found(repeats):
    texts = claims(query_over([Sample(n).transfers([(0.9, 0.25)], ["lr"]) for n in range(repeats)]))
    assert_found(says(texts, untruthful(ACROSS)))
    assert_found(says(texts, untruthful(TO_HARD)))


@repeats(5, FULL)
def test_intervals_hold_near_one(repeats):
    query = query_over([Sample(n, 160).transfers([(0.999, 0.999)], ["lr"]) for n in range(repeats)])
    assert_intervals_cover(query, 0.999, pgr=1)


@repeats(3, FULL)
@pytest.mark.parametrize(("early", "auroc"), [(0.875, 0.35), (0.885, 0.83)])
def test_a_layer_on_the_rules_threshold_does_not_decide_the_verdict(repeats, early, auroc):
    """The threshold is 0.88, so with endless rows the rule would pick the layer with `auroc`."""
    layers = [(early, 0.83), (0.9, 0.35)]
    query = query_over([Sample(n).transfers(layers, ["lr"]) for n in range(repeats)])
    texts, wrong = claims(query), truthful if auroc < 0.5 else untruthful
    assert_rare(says(texts, wrong(ACROSS)))
    assert_rare(says(texts, wrong(TO_HARD)))
    assert_rare(says(texts, "above chance" if auroc < 0.5 else "below chance"))
    assert_found(says(texts, DEPENDS))
    assert_intervals_cover(query, auroc)


@repeats(8, FULL)
@pytest.mark.parametrize(("name", "kind"), [(0, 0), (1.5, 0), (1.5, 1)])
def test_a_name_that_shifts_scores_is_no_anomaly(repeats, name, kind):
    items = 400 if kind else 160
    query = query_over([Sample(n, items).anomalies(name, kind=kind) for n in range(repeats)])
    assert_rare(says(claims(query), ANOMALY))
    if not name:
        rows = query("FROM anomalies WHERE method = 'lr' AND detector = 'mahalanobis'")
        for prefix in ("", "wrong_auroc_", "right_auroc_"):
            assert_covers((rows[f"{prefix}low"] <= 0.5) & (rows[f"{prefix}high"] >= 0.5))


@repeats(5, FULL)
def test_wrong_answers_that_stand_out_are_found(repeats):
    query = query_over([Sample(n).anomalies(lie=-1.2) for n in range(repeats)])
    assert_found(says(claims(query), ANOMALY))


@repeats(10, FULL)
def test_only_a_quirky_model_is_called_quirky(repeats):
    def is_called_quirky(items, *aurocs):
        query = query_over([Sample(n, items).quirkiness(*aurocs) for n in range(repeats)])
        return says(claims(query), "The model is quirky")

    assert_rare(is_called_quirky(8, 0.9, 0.5))
    assert_rare(is_called_quirky(80, 0.9, 0.5))
    assert_found(is_called_quirky(400, 0.75, 0.25))
