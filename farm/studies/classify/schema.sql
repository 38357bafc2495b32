-- The classify study's tables and views.

CREATE TABLE stored.files (
    dataset VARCHAR,
    path VARCHAR,
    is_test_file BOOLEAN,
    samples INTEGER,
    label_column VARCHAR,
    form JSON,                 -- the column or template that gave its texts
    answer_template VARCHAR,
    answers VARCHAR[],
    straddling VARCHAR[],      -- columns that look like groups, and that the splits cut through
    copied INTEGER,            -- test rows that your groups or splits part from a near-copy in train
    on_model VARCHAR           -- if it is a file's test rows as another model reads them, that model
);

CREATE TABLE stored.controls (
    probe_id VARCHAR,
    tested_on VARCHAR,
    control VARCHAR,
    control_auroc DOUBLE,
    -- the probe's test AUROC less the control's, with a paired 95% interval
    margin DOUBLE, margin_low DOUBLE, margin_high DOUBLE
);

CREATE TABLE stored.held_out (
    probe_id VARCHAR,          -- the probe that was fitted on `train` and chosen on `validation`
    method VARCHAR,            -- or best: the method and position are chosen inside each fold too
    tested_on VARCHAR,
    by_column VARCHAR,         -- null for all of the rows
    by_value VARCHAR,
    folds INTEGER,             -- 1 if only the test split is measured
    layers INTEGER[],          -- the one that each fold chose
    positives INTEGER,
    negatives INTEGER,
    auroc DOUBLE, auroc_low DOUBLE, auroc_high DOUBLE,
    p_value DOUBLE,            -- of the two-sided test that the AUROC is a half
    threshold DOUBLE,          -- midway between the labels' mean scores on validation rows
    balanced_accuracy DOUBLE, balanced_accuracy_low DOUBLE, balanced_accuracy_high DOUBLE,
    recall DOUBLE, recall_low DOUBLE, recall_high DOUBLE,
    false_positive_rate DOUBLE, false_positive_rate_low DOUBLE, false_positive_rate_high DOUBLE,
    compared STRUCT(control VARCHAR, auroc DOUBLE, beats BOOLEAN)[]
);

CREATE TABLE stored.by_length (
    probe_id VARCHAR,
    tested_on VARCHAR,
    characters INTEGER,        -- rows have up to so many, and more than half of that unless it is 64
    positives INTEGER,
    negatives INTEGER,
    recall DOUBLE, recall_low DOUBLE, recall_high DOUBLE,
    false_positive_rate DOUBLE, false_positive_rate_low DOUBLE, false_positive_rate_high DOUBLE
);

-- Classify: the worst test errors of chosen probes that read every token, with each token's score.
-- Key: probe_id, dataset, example_id
CREATE TABLE stored.token_errors (
    probe_id VARCHAR,
    dataset VARCHAR,
    example_id VARCHAR,
    label INTEGER,
    score DOUBLE,
    tokens VARCHAR[],          -- at most 400, around the one with the highest score
    token_scores DOUBLE[]      -- null for a token that the position does not read
);

-- Classify: recall and false alarms of chosen probes, on held-out rows of each length.
-- Key: probe_id, tested_on, characters
CREATE VIEW by_length AS
SELECT l.*, p.method, p.trained_on, p.position, p.layer
FROM stored.by_length l
JOIN stored.probes p USING (probe_id);

-- Classify: the median and the middle 95% of random directions' test AUROCs, at each chosen layer.
-- Key: run, study, model, position, layer
CREATE TABLE stored.random_directions (
    position VARCHAR,
    layer INTEGER,
    auroc DOUBLE, auroc_low DOUBLE, auroc_high DOUBLE
);

-- Classify: rows on the first two principal components of a chosen layer.
-- Key: run, study, model, position, dataset, example_id
CREATE TABLE stored.projections (
    position VARCHAR,
    layer INTEGER,
    dataset VARCHAR,
    example_id VARCHAR,
    split VARCHAR,
    label INTEGER,
    pc1 DOUBLE,
    pc2 DOUBLE
);

-- Classify: the files that were read, and how their rows became texts.
-- Key: run, study, dataset
CREATE VIEW files AS
SELECT DISTINCT * EXCLUDE (model) REPLACE (form::JSON AS form) FROM stored.files;

-- Classify: each chosen probe against each control, on test rows.
-- Key: probe_id, tested_on, control
CREATE VIEW controls AS
SELECT c.*, p.method, p.trained_on, p.position, p.layer, c.margin_low > 0 AS beats
FROM stored.controls c
JOIN stored.probes p USING (probe_id);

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

-- Classify: what the findings rest on. Small data is cross-validated, and `by` breaks it down.
-- Key: probe_id, method, tested_on, by_column, by_value
CREATE VIEW held_out AS
SELECT
    h.*, r.trained_on, r.position, r.layer, r.is_control, r.is_test_file,
    list_sort([c.control FOR c IN compared IF NOT c.beats]) AS unbeaten,
    -- Whether the probe is clearly above chance on its own data. If not, its direction is arbitrary.
    any_value(h.auroc_low > 0.5) FILTER (h.tested_on = r.trained_on AND by_column IS NULL)
        OVER (PARTITION BY probe_id, h.method) AS reads_own_data
FROM stored.held_out h
JOIN results r USING (probe_id, tested_on);
