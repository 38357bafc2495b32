"""The obvious query gives the right answer, on a store that holds every collision."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForCausalLM

import farm
from farm.store.runs import Run
from farm.store.schema import table_schemas, views
from farm.store.storage import Storage
from tests import literal, tiny

PROMISED = {
    "models": "model base_model revision commit dtype backend finetune layers width",
    "prompts": "study prompt_id dataset example_id group_id variant side split label text",
    "activations": "study prompt_id model dataset example_id variant side position layer vector",
    "probes": "study probe_id model dataset method recipe trained_on position layer seed "
    "direction bias",
    "scores": "study probe_id dataset example_id variant split label score",
    "metrics": "study probe_id model dataset method trained_on tested_on variant split position "
    "layer metric value low high n chosen",
    "coherence": "study probe_id model dataset method trained_on split layer accuracy "
    "sensitivity e1 e2 e3 e4 e_rank",
    "main_table": "study probe_id accuracy e_rank chosen_by",
    "interventions": "study model dataset method variant strength layer label effect effect_raw "
    "low high",
    "transfers": "study probe_id model dataset templates finetune method transfer subset layer "
    "auroc low high is_eil floor_auroc ceiling_auroc",
    "runs": "status started finished settings versions vectors_computed probes_fitted model_loads",
}


@pytest.fixture(scope="module")
def every_run(farmed):
    with farm.Store(farmed.path, runs=[run["run"] for run in farmed.runs]).connect() as connection:
        yield connection


def count(connection, rows):
    return connection.execute(f"SELECT count(*) FROM {rows}").fetchall()[0][0]


@pytest.mark.parametrize("view", views(), ids=lambda view: view.name)
def test_a_views_key_names_one_row(every_run, view):
    keys = f"(SELECT DISTINCT {', '.join(view.key)} FROM {view.name})"
    assert count(every_run, view.name) == count(every_run, keys) > 0


@pytest.mark.parametrize("view", views(), ids=lambda view: view.name)
def test_a_view_has_its_promised_columns(every_run, view):
    promised = {"sweep", "run", *PROMISED.get(view.name, "").split()}
    assert promised <= set(every_run.sql(f"FROM {view.name}").columns)


def test_the_built_in_studies_fill_every_column(every_run):
    """Absent columns are stored as null, so a study that forgot one would not fail."""
    empty = {
        f"{table}.{column}"
        for table in table_schemas()
        for column, filled in every_run.sql(f"SELECT count(COLUMNS(*)) FROM stored.{table}")
        .pl()
        .row(0, named=True)
        .items()
        if not filled
    }
    # These need a quirky model that has learned its task. The tests of its verdicts fill them.
    learned = {f"transfer_verdicts.pgr{end}" for end in ("", "_low", "_high")}
    learned |= {"anomalies.wrong_auroc_low", "anomalies.wrong_auroc_high"}
    assert empty - learned == {"runs.error", "reads.token", "edited_reads.token"}


def test_one_probe_of_each_study_and_model_is_best_on_validation_rows(farmed):
    best = farmed.store.sql(
        "SELECT DISTINCT model, trained_on, validation_auroc FROM results "
        "WHERE is_best AND study = 'own' ORDER BY 1"
    )
    expected = farmed.store.sql(
        "SELECT model, trained_on, max(value) FROM metrics WHERE study = 'own' "
        "AND trained_on = 'all' AND split = 'validation' AND metric = 'auroc' "
        "AND method IN ('lr', 'mean-diff-pair') GROUP BY ALL ORDER BY 1"
    )
    assert best.rows() == expected.rows() != []


@pytest.mark.parametrize(
    "join",
    [
        "activations JOIN prompts USING (prompt_id)",
        "activations JOIN models USING (run, model)",
        "scores JOIN probes USING (probe_id)",
        "metrics JOIN probes USING (probe_id)",
        "coherence JOIN probes USING (probe_id)",
        "edited_activations JOIN prompts USING (prompt_id) JOIN edits USING (edit_id)",
        "edited_scores JOIN probes USING (probe_id) JOIN edits USING (edit_id)",
        "transfers JOIN probes USING (probe_id)",
        "probes JOIN models USING (run, model)",
        "results JOIN probes USING (probe_id)",
        "controls JOIN probes USING (probe_id)",
        "trials JOIN probes USING (probe_id)",
    ],
)
def test_a_join_on_an_id_neither_adds_nor_drops_rows(every_run, join):
    assert count(every_run, join) == count(every_run, join.split()[0])


def test_views_show_the_latest_finished_run_of_each_sweep(farmed):
    first, second, again = (run["run"] for run in farmed.runs)
    assert set(farmed.store.sql("SELECT run FROM probes")["run"]) == {second, again}
    named = farm.Store(farmed.path, runs=[first])
    assert set(named.sql("SELECT run FROM probes")["run"]) == {first}
    assert len(named.sql("FROM runs")) == 3


def test_a_study_shows_its_own_layers_though_shards_hold_more(farmed):
    layers = farmed.store.sql(
        "SELECT sweep, study, list(DISTINCT layer ORDER BY layer), count(*) FROM activations "
        "WHERE dataset = 'geography' AND model = 'lab/tiny@late' GROUP BY ALL ORDER BY ALL"
    )
    assert layers.rows() == [
        ("first", "at-answer", [2], 60 * 14),
        ("first", "whole", [1, 2, 3], 60 * 14 * 2 * 3),
        ("second", "whole", [1, 3], 80 * 14 * 2),
    ]


@pytest.mark.parametrize("revision", ["early", "late"])
@pytest.mark.parametrize(("position", "token"), [("last", -1), ("answer", -2)])
def test_a_row_holds_the_vector_of_its_own_text_and_model(farmed, revision, position, token):
    vectors, rows = farmed.store.activations(
        layer=3, position=position, sweep="first", study="whole", model=f"lab/tiny@{revision}"
    )
    network = AutoModelForCausalLM.from_pretrained(farmed.models[revision])
    assert len(rows) == 60 * 14
    for vector, text in zip(vectors[::41], rows["text"][::41], strict=True):
        streams, _ = literal.run_alone(network, tiny.tokenizer().encode(text))
        assert literal.relative_error(vector, streams[3, token]) < 1e-4


def test_vectors_of_several_models_are_never_mixed_in_one_array(farmed):
    with pytest.raises(farm.FarmError, match="Choose one by model"):
        farmed.store.activations(layer=1, sweep="first", study="whole")


def test_a_second_run_computes_nothing_and_gives_the_same_numbers(farmed):
    first, _, again = farmed.runs
    clean, edited = 60 * 14 * 2, 12 * 2 * (4 * 2 * 2 + 2)
    quirky = len(farmed.store.sql("FROM prompts WHERE study LIKE 'quirky%'"))
    own = 2 * 590 * (3 * 2 + 1)
    texts = farmed.store.sql("SELECT text FROM prompts WHERE study = 'monitor'")["text"]
    # Each token after the first, and the mean of the embeddings.
    own += sum(len(tiny.tokenizer().encode(text)) for text in texts)
    assert first["vectors_computed"] == 3 * (2 * (clean + edited) + quirky) + own
    assert (again["vectors_computed"], again["same_as"]) == (0, first["run"])
    assert (first["probes_fitted"] > 0, again["probes_fitted"]) == (True, 0)
    assert again["tokens_computed"] == again["model_loads"] == 0
    assert "is loaded" not in farmed.outputs[2].stderr
    query = "SELECT * EXCLUDE (run, probe_id) FROM coherence ORDER BY ALL"
    before, after = (
        farm.Store(farmed.path, runs=[run["run"]]).sql(query) for run in (first, again)
    )
    assert before.equals(after)


def test_truth_judgment_stores_the_position_that_it_probes(farmed):
    query = "SELECT DISTINCT position FROM activations WHERE sweep = ? AND study = ?"
    assert farmed.store.sql(query, ["first", "at-answer"]).rows() == [("answer",)]
    assert farmed.store.sql(query, ["second", "whole"]).rows() == [("last",)]


def test_runs_with_fewer_columns_or_more_open_beside_todays(farmed, tmp_path):
    store = farm.Store(shutil.copytree(farmed.path, tmp_path / "copy"))
    old, new = (store.path / "runs" / run["run"] for run in farmed.runs[1:])
    for record in (run / "runs/record.parquet" for run in (old, new)):
        # Their lists of files would notice what follows.
        pq.write_table(pq.read_table(record).drop_columns("files"), record)
    for table, column in [("runs", "model_loads"), ("metrics", "n"), ("prompts", "extra")]:
        for part in old.glob(f"{table}/*.parquet"):
            pq.write_table(pq.read_table(part).drop_columns(column), part)
        for part in new.glob(f"{table}/*.parquet"):
            rows = pq.read_table(part)
            pq.write_table(rows.add_column(0, "later", [[1] * len(rows)]), part)
        query = f"SELECT run, count(*), count({column}) FROM {table} GROUP BY ALL ORDER BY ALL"
        assert store.sql(query).rows() == [
            (run, count, 0 if run == old.name else filled)
            for run, count, filled in farmed.store.sql(query).rows()
        ]
    alone = farm.Store(store.path, runs=[old.name])
    assert alone.sql("SELECT count(n), count(*) > 0 FROM metrics").row(0) == (0, True)


def test_a_copied_store_works_and_hides_an_unfinished_run(farmed, tmp_path, cli):
    copy = shutil.copytree(farmed.path, tmp_path / "copy")
    unfinished = Run.start(Storage.open(copy), "first", "{}")
    query = "SELECT run, count(*) FROM activations GROUP BY ALL ORDER BY ALL"
    assert farm.Store(copy).sql(query).equals(farmed.store.sql(query))
    assert unfinished.run in cli("sql", query, "--store", copy).err


@pytest.mark.parametrize("damage", [Path.unlink, Path.touch], ids=["deleted", "emptied"])
def test_a_lost_shard_fails_only_the_queries_that_need_it(farmed, tmp_path, damage):
    store = farm.Store(shutil.copytree(farmed.path, tmp_path / "copy"))
    shard = store.path / store.sql("SELECT min(shard) FROM stored.reads").item()
    shard.write_bytes(b"")
    damage(shard)
    assert len(store.sql("FROM main_table")) == len(farmed.store.sql("FROM main_table"))
    with pytest.raises(farm.FarmError, match=rf"{shard.name} is missing or damaged. Run the sweep"):
        store.sql("SELECT count(*) FROM activations")
