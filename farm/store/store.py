"""The public `Store` class, through which users query and maintain a store."""

from collections.abc import Callable, Sequence
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
from jaxtyping import Float

from farm.errors import FarmError
from farm.store import database, maintenance
from farm.store.queries import one_line_errors, query_frame
from farm.store.runs import Run, read_runs, shown_runs
from farm.store.schema import Definition, views
from farm.store.storage import Root, Storage, store_path
from farm.store.verify import verify


class Store:
    """The store at `path`; by default `$FARM_STORE`, or else `~/farm-store`.

    Its views show the named `runs`, or else the latest finished run of each sweep.
    """

    def __init__(self, path: str | Path | None = None, *, runs: Sequence[str] = ()) -> None:
        self._storage = Storage.open(store_path(path))
        self._named = tuple(runs)

    @property
    def path(self) -> Root:
        return self._storage.root

    def __repr__(self) -> str:
        return f"<Store {self.path}>"

    def connect(self) -> duckdb.DuckDBPyConnection:
        """Opens a DuckDB connection with the views, as the store stands now.

        A query that needs a damaged or missing file raises DuckDB's error, which names the file.
        """
        runs = read_runs(self._storage)
        with one_line_errors():
            return database.connect(self._storage, runs, shown_runs(runs, self._named))

    def views(self) -> list[Definition]:
        """Lists the views, with those that the shown runs' own studies have added."""
        return views(database.study_sql(shown_runs(read_runs(self._storage), self._named)))

    def sql(self, query: str, parameters: Sequence[object] = ()) -> pl.DataFrame:
        """Runs a DuckDB query, with `parameters` in place of its question marks.

        Returns the rows as a Polars frame. The query may only read.
        """
        with self.connect() as connection:
            return query_frame(connection, query, parameters)

    def activations(
        self, *, layer: int, position: str = "last", **filters: str | int
    ) -> tuple[Float[np.ndarray, "row width"], pl.DataFrame]:
        """Reads one model's vectors at a layer and a position.

        `filters` are values that columns of the frame must have, such as `split="test"`.
        Returns an array with a row for each vector, and a frame that describes each row.
        """
        columns = ["layer", "position", *(name.replace('"', '""') for name in filters)]
        conditions = " AND ".join(f'"{column}" = ?' for column in columns)
        rows = self.sql(
            "FROM (SELECT p.*, a.model, a.position, a.token, a.layer, a.vector"
            " FROM activations a JOIN prompts p USING (prompt_id))"
            f" WHERE {conditions}",
            [layer, position, *filters.values()],
        ).sort("dataset", pl.col("example_id").str.zfill(32), "variant", "side", "token")
        sources = rows.select("sweep", "run", "study", "model").unique().sort(pl.all())
        if sources.is_empty():
            raise FarmError("No stored vector matches. The view `activations` shows what there is.")
        if differing := [column.name for column in sources if column.n_unique() > 1]:
            raise FarmError(f"Several sets of vectors match. Choose one by {', '.join(differing)}.")
        vectors = rows["vector"].list.to_array(len(rows["vector"][0])).to_numpy(writable=True)
        return vectors, rows.drop("vector")

    def status(self) -> pl.DataFrame:
        """Returns the number of files and bytes of each part of the store."""
        return maintenance.status(self._storage)

    def verify(self, *, repair: bool = False) -> pl.DataFrame:
        """Returns the damaged and missing files. `repair` deletes those that can be recomputed."""
        return verify(self._storage, repair=repair)

    def prune(
        self,
        confirm: Callable[[maintenance.Pruning], bool],
        *,
        keep: Sequence[str] = (),
        drop: Sequence[str] = (),
        superseded: bool = False,
    ) -> maintenance.Pruning | None:
        """Frees the activations that no kept or running sweep uses, if `confirm` agrees.

        Each sweep's latest finished run is kept, unless `drop` names the sweep, and so are `keep`.
        `superseded` also deletes each sweep's older runs whole, and the fits that no kept run uses.
        Returns what was freed, or None if `confirm` refused.
        """
        plan = maintenance.plan_pruning(self._storage, keep, drop, superseded)
        if not confirm(plan):
            return None
        return maintenance.prune(self._storage, keep, drop, plan, superseded)

    def unseen_runs(self) -> list[Run]:
        """Lists each sweep's newest run, if the views pass over it because it has not finished."""
        newest = {run.sweep: run for run in read_runs(self._storage) if run.sweep}
        return [run for run in newest.values() if run.status != "finished" and not self._named]
