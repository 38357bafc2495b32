"""The report's chapter on users' own data."""

from farm.report.parts import Chapter, Table
from farm.studies.classify.report.figures import FIGURES
from farm.studies.classify.report.findings import findings

RESULTS = Table(
    "results",
    "Probes and controls",
    "Each on test rows of the data that it was trained on, at the layer chosen on validation rows. "
    "With under 100 negative rows, recall at 1% false positives is recall with none.",
    """
    SELECT run, study, model, trained_on, method, position, layer, n, COLUMNS('^(auroc|acc|recall)')
    FROM results WHERE tested_on = trained_on AND trained_on NOT LIKE 'all-but-%'
    ORDER BY study, model, run, trained_on, is_control, method, position""",
    {
        "trained_on": "Data",
        "method": "Method",
        "position": "Position",
        "layer": "Layer",
        "auroc": "AUROC",
        "accuracy": "Accuracy",
        "recall_at_1pct_fpr": "Recall at 1% FPR",
        "n": "n",
    },
)
ERRORS = Table(
    "errors",
    "The worst errors",
    "Of the files that it was trained on, the test rows that the best probe on validation rows "
    "gets most wrong. Check their labels.",
    """
    WITH best AS (SELECT DISTINCT run, study, model, probe_id FROM results WHERE is_best)
    SELECT run, study, model, dataset, example_id, s.label, score,
        if(length(text) > 400, left(text, 150) || ' … ' || right(text, 250), text) AS text
    FROM best JOIN scores s USING (run, study, probe_id)
    JOIN prompts p USING (run, study, dataset, example_id)
    ANTI JOIN (FROM files WHERE is_test_file) USING (run, study, dataset)
    WHERE s.split = 'test' AND side = 'single' AND (score > 0) != (s.label = 1)
    QUALIFY row_number() OVER (PARTITION BY probe_id ORDER BY abs(score) DESC, prompt_id) <= 12
    ORDER BY study, model, run, abs(score) DESC""",
    {"text": "Text", "label": "Label", "score": "Log-odds", "dataset": "File", "example_id": "Row"},
)

CHAPTER = Chapter(
    "Probes on your data",
    "Does the model represent the label, where, and does that hold on other data? Layers and "
    "penalties are chosen on validation rows, and numbers are from test rows. Ranges and bands are "
    "95% bootstrap intervals over groups.",
    [RESULTS, ERRORS],
    FIGURES,
    findings,
)
