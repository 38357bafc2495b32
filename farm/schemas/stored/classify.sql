-- The tables of the classify study.

CREATE TABLE stored.files (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
    dataset VARCHAR,
    path VARCHAR,
    is_test_file BOOLEAN,
    samples INTEGER,
    label_column VARCHAR,
    form JSON,                 -- the column or template that gave its texts
    answer_template VARCHAR,
    answers VARCHAR[]
);

CREATE TABLE stored.controls (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
    probe_id VARCHAR,
    tested_on VARCHAR,
    control VARCHAR,
    control_auroc DOUBLE,
    -- the probe's test AUROC less the control's, with a paired 95% bootstrap interval
    margin DOUBLE, margin_low DOUBLE, margin_high DOUBLE
);

CREATE TABLE stored.projections (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
    position VARCHAR,
    layer INTEGER,
    dataset VARCHAR,
    example_id VARCHAR,
    split VARCHAR,
    label INTEGER,
    pc1 DOUBLE,
    pc2 DOUBLE
);
