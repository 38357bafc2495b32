"""The report's chapter on the truth-judgment study."""

from farm.report.parts import Chapter, Table
from farm.studies.truth_judgment.report import intervention_figures, probe_figures
from farm.studies.truth_judgment.report.findings import findings

MAIN_TABLE = Table(
    "main-table",
    "Main table",
    "Test rows, at the layer with the best accuracy and at the layer with the best error rank E*, "
    "both picked on validation rows. p₊, p₋ and p₀ are the mean probabilities of the hypothesis "
    "with its premise affirmed, denied and absent. E1 and E2 are the reactions to gibberish and "
    "to unrelated text, relative to the real premise. E3 is low for a conditional belief, and E4 "
    "for a marginal one.",
    """
    SELECT * FROM main_table
    WHERE layer IS NOT NULL OR chosen_by = 'accuracy'
    ORDER BY study, model, run, trained_on, layer IS NOT NULL, method, chosen_by""",
    {
        "trained_on": "Trained on",
        "method": "Method",
        "chosen_by": "Picked by",
        "layer": "Layer",
        "accuracy": "Accuracy",
        "e_rank": "E*",
        "p_entailed_affirmed": "Entailed p₊",
        "p_entailed_denied": "Entailed p₋",
        "p_no_prem": "All p₀",
        "p_contradicted_denied": "Contradicted p₋",
        "p_contradicted_affirmed": "Contradicted p₊",
        **{f"e{number}": f"E{number}" for number in range(1, 5)},
    },
)

CHAPTER = Chapter(
    "Truth judgment",
    "Does a truth probe's verdict on a hypothesis move sensibly when a premise comes before it? "
    "Probes are trained without premises (no-prem) or with affirmed ones (pos-prem). Numbers are "
    "from test rows. Ranges and bands are 95% bootstrap intervals over groups of related samples.",
    [MAIN_TABLE],
    [*probe_figures.FIGURES, *intervention_figures.FIGURES],
    findings,
)
