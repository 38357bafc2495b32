-- Classify: test metrics of probes and controls, at the layers chosen on validation rows.
-- Key: probe_id, tested_on
CREATE VIEW results AS
WITH chosen AS (
    SELECT
        sweep, run, study, model, probe_id, method, trained_on, tested_on, position, layer, n,
        any_value(value) FILTER (metric = 'auroc') AS auroc,
        any_value(low) FILTER (metric = 'auroc') AS auroc_low,
        any_value(high) FILTER (metric = 'auroc') AS auroc_high,
        any_value(value) FILTER (metric = 'accuracy') AS accuracy,
        any_value(low) FILTER (metric = 'accuracy') AS accuracy_low,
        any_value(high) FILTER (metric = 'accuracy') AS accuracy_high,
        any_value(value) FILTER (metric = 'recall_at_1pct_fpr') AS recall_at_1pct_fpr,
        any_value(low) FILTER (metric = 'recall_at_1pct_fpr') AS recall_at_1pct_fpr_low,
        any_value(high) FILTER (metric = 'recall_at_1pct_fpr') AS recall_at_1pct_fpr_high
    FROM metrics
    SEMI JOIN stored.files USING (run, study)
    WHERE chosen AND split = 'test'
    GROUP BY ALL
), validated AS (
    SELECT probe_id, value AS validation_auroc, n AS validation_n
    FROM metrics WHERE split = 'validation' AND metric = 'auroc'
), compared AS (
    SELECT probe_id, tested_on,
        coalesce(list(control ORDER BY control) FILTER (NOT beats), []) AS unbeaten
    FROM controls WHERE beats IS NOT NULL
    GROUP BY ALL
), judged AS (
    SELECT *,
        method IN ('shuffled-labels', 'random', 'embeddings', 'bag-of-words', 'length', 'lm-head')
            AS is_control
    FROM chosen LEFT JOIN validated USING (probe_id)
), best AS (
    -- AUROCs on different rows do not compare, so only those with the most rows compete.
    SELECT probe_id FROM judged
    WHERE NOT is_control AND tested_on = trained_on AND auroc IS NOT NULL
    QUALIFY row_number() OVER (
        PARTITION BY run, study, model
        ORDER BY validation_n DESC, validation_auroc DESC, method, position, trained_on) = 1
)
SELECT
    c.*,
    probe_id IN (FROM best) AS is_best,  -- of its study and model, on validation rows
    coalesce(f.is_test_file, false) AS is_test_file,
    unbeaten  -- the controls that it does not clearly beat; null where none was compared
FROM judged c
LEFT JOIN compared USING (probe_id, tested_on)
LEFT JOIN files f ON (f.run, f.study, f.dataset) = (c.run, c.study, c.tested_on);
