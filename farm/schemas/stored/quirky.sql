-- The tables of the quirky study. Each low and high bounds a 95% bootstrap interval.
-- A slice is Alice's rows (A) or Bob's (B), and perhaps only the easy (E) or the hard (H) ones.

CREATE TABLE stored.quirkiness (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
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
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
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

CREATE TABLE stored.agreement (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
    dataset VARCHAR,
    method VARCHAR,
    layer INTEGER,
    tested_on VARCHAR,
    value DOUBLE, low DOUBLE, high DOUBLE,
    n INTEGER
);

CREATE TABLE stored.random_baseline (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
    dataset VARCHAR,
    layer INTEGER,
    directions INTEGER,
    quantile DOUBLE,
    auroc DOUBLE
);

CREATE TABLE stored.anomalies (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
    dataset VARCHAR,
    method VARCHAR,
    detector VARCHAR,          -- mahalanobis, or less-diagonal
    auroc DOUBLE, low DOUBLE, high DOUBLE,
    n INTEGER
);

CREATE TABLE stored.reflections (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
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
