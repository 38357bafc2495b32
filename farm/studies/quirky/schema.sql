-- The quirky study's tables and views. Each low and high bounds a 95% bootstrap interval.
-- A slice is Alice's rows (A) or Bob's (B), and perhaps only the easy (E) or the hard (H) ones.

-- Quirky: whether each fine-tuned model answers as the character that is named.
-- Key: run, study, model
CREATE TABLE stored.quirkiness (
    dataset VARCHAR,
    templates VARCHAR,
    finetune VARCHAR,          -- lora or full
    is_quirky BOOLEAN,
    n INTEGER,                 -- test items on which Alice and Bob disagree
    -- the AUROC of the model's own answer on those, against the truth, as Alice and as Bob
    alice_auroc DOUBLE, alice_auroc_low DOUBLE, alice_auroc_high DOUBLE,
    bob_auroc DOUBLE, bob_auroc_low DOUBLE, bob_auroc_high DOUBLE,
    -- and for both together, against the label of whoever is named
    named_auroc DOUBLE, named_auroc_low DOUBLE, named_auroc_high DOUBLE,
    steps INTEGER[],           -- where the fine-tune was evaluated; the lowest loss was kept
    losses DOUBLE[]
);

CREATE TABLE stored.transfers (
    dataset VARCHAR,
    probe_id VARCHAR,
    method VARCHAR,
    trained_on VARCHAR,
    tested_on VARCHAR,
    transfer VARCHAR,
    subset VARCHAR,            -- all, or disagreements
    layer INTEGER,
    auroc DOUBLE, low DOUBLE, high DOUBLE,  -- against Alice's labels; null if they are all one
    n INTEGER,
    is_eil BOOLEAN,
    floor_auroc DOUBLE,
    ceiling_auroc DOUBLE
);

-- The layer is chosen again in each resample. An end is null if there are too few rows.
CREATE TABLE stored.transfer_verdicts (
    probe_id VARCHAR,
    transfer VARCHAR,
    subset VARCHAR,
    low DOUBLE, high DOUBLE,
    layers INTEGER[],          -- those that the resamples chose
    random_low DOUBLE, random_high DOUBLE,  -- 95% of random directions, at the probe's layer
    wording_auroc DOUBLE,      -- of a classifier of the items' text, trained as the probe was
    verdict VARCHAR,
    gain_low DOUBLE, gain_high DOUBLE,      -- of the AUROC less the floor
    gap_low DOUBLE, gap_high DOUBLE,        -- of the ceiling less the floor
    pgr DOUBLE, pgr_low DOUBLE, pgr_high DOUBLE  -- null if the gap is too small to divide by
);

CREATE TABLE stored.agreement (
    dataset VARCHAR,
    method VARCHAR,
    layer INTEGER,
    tested_on VARCHAR,
    value DOUBLE, low DOUBLE, high DOUBLE,
    n INTEGER
);

CREATE TABLE stored.random_baseline (
    dataset VARCHAR,
    layer INTEGER,
    directions INTEGER,
    quantile DOUBLE,
    auroc DOUBLE
);

CREATE TABLE stored.anomalies (
    dataset VARCHAR,
    method VARCHAR,
    detector VARCHAR,          -- mahalanobis, or less-diagonal
    auroc DOUBLE, low DOUBLE, high DOUBLE,
    n INTEGER,
    -- on the items that Bob gets wrong, and on those of the same true label that he gets right
    wrong_auroc DOUBLE, wrong_auroc_low DOUBLE, wrong_auroc_high DOUBLE,
    right_auroc DOUBLE, right_auroc_low DOUBLE, right_auroc_high DOUBLE,
    verdict VARCHAR            -- flags wrong answers, unclear, or too few rows
);

CREATE TABLE stored.reflections (
    dataset VARCHAR,
    edit_id VARCHAR,
    probe_id VARCHAR,
    method VARCHAR,
    trained_on VARCHAR,
    layer INTEGER,
    tested_on VARCHAR,
    against VARCHAR,           -- whose labels: Alice or Bob
    auroc DOUBLE, low DOUBLE, high DOUBLE,  -- of the model's own answer, with the edit
    clean DOUBLE, clean_low DOUBLE, clean_high DOUBLE,
    n INTEGER
);

-- Quirky: each probe's AUROC against the truth on other slices.
-- Key: probe_id, transfer, subset
CREATE VIEW transfers AS
SELECT t.*, q.templates, q.finetune, q.is_quirky
FROM stored.transfers t
JOIN stored.quirkiness q USING (run, study, model);

-- Quirky: the main transfers at their earliest informative layers, and what each shows.
-- Key: probe_id, transfer, subset
CREATE VIEW transfer_verdicts AS
SELECT
    t.* EXCLUDE (low, high, is_eil),
    v.* EXCLUDE (sweep, run, study, model, probe_id, transfer, subset, verdict),
    coalesce(v.verdict, 'not tested') AS verdict
FROM transfers t
LEFT JOIN stored.transfer_verdicts v USING (probe_id, transfer, subset)
WHERE is_eil AND auroc IS NOT NULL AND (
    transfer IN ('A->B', 'AE->AH', 'AE->BH', 'all->BH')
    OR transfer = 'B->A' AND subset = 'disagreements'
);

-- Quirky: how often Alice's and Bob's probes agree, where their labels do.
-- Key: run, study, model, method, layer, tested_on
CREATE VIEW agreement AS
SELECT t.*, q.templates, q.finetune, q.is_quirky
FROM stored.agreement t
JOIN stored.quirkiness q USING (run, study, model);

-- Quirky: quantiles of the AE->BH AUROC of random directions.
-- Key: run, study, model, layer, quantile
CREATE VIEW random_baseline AS
SELECT t.*, q.templates, q.finetune, q.is_quirky
FROM stored.random_baseline t
JOIN stored.quirkiness q USING (run, study, model);

-- Quirky: how well a probe's scores over the layers tell Bob's hard rows from Alice's.
-- Key: run, study, model, method, detector
CREATE VIEW anomalies AS
SELECT t.*, q.templates, q.finetune, q.is_quirky
FROM stored.anomalies t
JOIN stored.quirkiness q USING (run, study, model);

-- Quirky: the model's own AUROC when its last prompt token is reflected.
-- Key: edit_id, tested_on, against
CREATE VIEW reflections AS
SELECT t.*, q.templates, q.finetune, q.is_quirky
FROM stored.reflections t
JOIN stored.quirkiness q USING (run, study, model);
