"""What a run ends with: its headline tables, and a query to try."""

import shlex

from farm.cli.output import print_table
from farm.runner import Outcome
from farm.store.folder import store_path


def print_summary(outcome: Outcome) -> None:
    record, store = outcome.record, outcome.store
    counts = record.counts
    kinds = list(dict.fromkeys(type(study) for study in outcome.sweep.studies))
    for kind in kinds:
        print(f"\n{kind.headline_title}")
        headline = store.sql(kind.headline)
        for (study, model), rows in headline.group_by("study", "model", maintain_order=True):
            print(f"\n{study} on {model}")
            print_table(rows.drop("study", "model"))
    print(
        f'\nRun {record.run} of "{record.sweep}" computed {counts.vectors_computed:,} vectors and '
        f"fitted {counts.probes_fitted:,} probes; it reused {counts.vectors_reused:,} and "
        f"{counts.probes_reused:,}."
    )
    if counts.steps_trained:
        print(f"It fine-tuned for {counts.steps_trained:,} steps.")
    print(f"Report: {outcome.report}")
    where = "" if store.path == store_path(None) else f" --store {shlex.quote(str(store.path))}"
    print(f'Try:\n  farm sql{where} --run {record.run} "{kinds[0].query_to_try}"')
