"""Prints a finished run's headline tables, and a query to try."""

import shlex

from farm.api.run import Outcome
from farm.cli.output import print_table
from farm.errors import printable
from farm.store.storage import store_path

_BEST_TO_EXPORT = """
    SELECT probe_id FROM results WHERE is_best
    ORDER BY validation_n DESC, validation_auroc DESC, study, model LIMIT 1"""


def print_summary(outcome: Outcome) -> None:
    record, store = outcome.record, outcome.store
    counts = record.counts
    for title, headline in outcome.headlines().items():
        print(f"\n{title}")
        for (study, model), rows in headline.group_by("study", "model", maintain_order=True):
            print("\n" + printable(f"{study} on {model}"))
            print_table(rows.drop("study", "model"))
    print(
        f'\nRun {record.run} of "{printable(record.sweep)}" computed {counts.vectors_computed:,} '
        f"vectors and fitted {counts.probes_fitted:,} probes; it reused {counts.vectors_reused:,} "
        f"and {counts.probes_reused:,}."
    )
    if counts.steps_trained:
        print(f"It fine-tuned for {counts.steps_trained:,} steps.")
    if record.same_as:
        print(f"It has the same results as run {record.same_as}, and shares its files.")
    print(f"Report: {outcome.report or 'none, as it could not be drawn'}")
    where = "" if store.path == store_path(None) else f" --store {shlex.quote(str(store.path))}"
    print(f'Try:\n  farm sql{where} --run {record.run} "{outcome.sweep.studies[0].query_to_try}"')
    for (best,) in store.sql(_BEST_TO_EXPORT).rows():
        out = f"probe-{best[:4]}{best[-4:]}"
        print(f"  farm export{where} --run {record.run} --probe {best} --out {out}")
