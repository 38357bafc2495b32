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
    "for a marginal one. Unmoved samples, which the premise does not move at all, are left out of "
    "E1 to E4. Noise gives large values of these scores, so the verdicts do not rest on them.",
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
        "e3_plus_e4": "E3 + E4",
        "n_unmoved": "Unmoved",
    },
)

VERDICTS = Table(
    "verdicts",
    "Verdicts",
    "Test rows, at the layer with the best accuracy on validation rows. A probe must beat chance, "
    "and then the AUROC of a classifier of the wording. Premise use is how much nearer the real "
    "premise takes a probability to its label than an unrelated premise does, and denial is how "
    "much denying the premise takes back. Noise gives 0 for both.",
    """
    SELECT * FROM verdicts
    WHERE n_groups IS NOT NULL
    ORDER BY study, model, run, trained_on, layer IS NOT NULL, method""",
    {
        "trained_on": "Trained on",
        "method": "Method",
        "layer": "Layer",
        "accuracy": "Accuracy",
        "beyond_wording": "Lead over wording",
        "premise_use": "Premise use",
        "denial": "Denial",
        "verdict": "Verdict",
    },
)

CHAPTER = Chapter(
    "Truth judgment",
    "Does a truth probe's verdict on a hypothesis move sensibly when a premise comes before it? "
    "Probes are trained without premises (no-prem) or with affirmed ones (pos-prem). Numbers are "
    "from test rows. Ranges and bands are 95% intervals over groups of related samples, and are "
    "left out where a label has fewer than 20 groups.",
    [VERDICTS, MAIN_TABLE],
    [*probe_figures.FIGURES, *intervention_figures.FIGURES],
    findings,
)
