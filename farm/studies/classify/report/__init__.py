"""The report's chapter on users' own data."""

from farm.report.parts import Chapter, Table
from farm.studies.classify.report.figures import FIGURES
from farm.studies.classify.report.findings import findings

_MEASURES = {
    "auroc": "AUROC",
    "balanced_accuracy": "Balanced accuracy",
    "positives": "Positives",
    "negatives": "Negatives",
}
RESULTS = Table(
    "results",
    "Probes and controls",
    "Each on held-out rows of the data that it was trained on. With 5 folds, every row is tested "
    "once, and each fold chooses its own layer. Recall at 1% false positives is on the test split, "
    "and needs 100 negative groups there.",
    """
    SELECT run, study, model, trained_on, method, position, layer, folds, positives, negatives,
        COLUMNS('^(auroc|balanced|recall_at)')
    FROM (SELECT probe_id, tested_on, COLUMNS('^recall_at') FROM results)
    JOIN held_out USING (probe_id, tested_on)
    WHERE tested_on = trained_on AND trained_on NOT LIKE 'all-but-%'
        AND method != 'best' AND by_column IS NULL
    ORDER BY study, model, run, trained_on, is_control, method, position""",
    {"trained_on": "Data", "method": "Method", "position": "Position", "layer": "Layer"}
    | _MEASURES
    | {"recall_at_1pct_fpr": "Recall at 1% FPR", "folds": "Folds"},
)
BREAKDOWN = Table(
    "breakdown",
    "By your columns",
    "The best probe on the held-out rows that have each value. Recall and false positives are at "
    "the threshold that was set on validation rows.",
    """
    SELECT run, study, model, tested_on, by_column, by_value, positives, negatives,
        COLUMNS('^(auroc|balanced|recall|false)')
    FROM held_out
    WHERE method = 'best' AND by_column IS NOT NULL AND (tested_on = trained_on OR is_test_file)
    ORDER BY study, model, run, is_test_file, tested_on, by_column, by_value""",
    {"tested_on": "Data", "by_column": "Column", "by_value": "Value"}
    | _MEASURES
    | {"recall": "Recall", "false_positive_rate": "False positives"},
)
ERRORS = Table(
    "errors",
    "The worst errors",
    "Of the files that it was trained on, the test rows that the best probe on validation rows "
    "gets most wrong, at the threshold that those rows set. Check their labels.",
    """
    WITH best AS (
        SELECT DISTINCT r.run, r.study, r.model, probe_id, coalesce(threshold, 0) AS threshold
        FROM results r LEFT JOIN held_out USING (probe_id, tested_on) WHERE is_best
    )
    SELECT run, study, model, dataset, example_id, s.label, score,
        if(length(text) > 400, left(text, 150) || ' … ' || right(text, 250), text) AS text
    FROM best JOIN scores s USING (run, study, probe_id)
    JOIN prompts p USING (run, study, dataset, example_id)
    ANTI JOIN (FROM files WHERE is_test_file) USING (run, study, dataset)
    WHERE s.split = 'test' AND side = 'single' AND (score > threshold) != (s.label = 1)
    QUALIFY row_number() OVER (
        PARTITION BY probe_id ORDER BY abs(score - threshold) DESC, prompt_id) <= 12
    ORDER BY study, model, run, abs(score - threshold) DESC""",
    {"text": "Text", "label": "Label", "score": "Log-odds", "dataset": "File", "example_id": "Row"},
)
TOKEN_ERRORS = Table(
    "token-errors",
    "The worst errors, token by token",
    "The test rows that each probe which reads every token gets most wrong. Orange tokens raise "
    "the score and blue ones lower it, each relative to the strongest in its row. Point at a token "
    "for its score.",
    """
    SELECT e.*, method || ' at ' || position AS probe
    FROM token_errors e JOIN probes USING (probe_id)
    ORDER BY e.study, e.model, e.run, probe, label, abs(score) DESC, e.dataset, example_id""",
    {"tokens": "Text", "probe": "Probe", "label": "Label", "score": "Log-odds"}
    | {"dataset": "File", "example_id": "Row"},
)

CHAPTER = Chapter(
    "Probes on your data",
    "Does the model represent the label, where, and does that hold on other data? Layers and "
    "penalties are chosen on validation rows, and numbers are from other rows. Ranges and bands "
    "are 95% intervals over groups, and are left out below 20 groups of either label.",
    [RESULTS, BREAKDOWN, ERRORS, TOKEN_ERRORS],
    FIGURES,
    findings,
)
