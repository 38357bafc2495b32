-- The tables that any run writes, as Parquet under runs/<run>/<table>/.
-- Writers take their columns and types from here. Query the views, not these.
-- A table may gain columns, which are null in the runs that were written before.

CREATE TABLE stored.runs (
    run VARCHAR,
    sweep VARCHAR,
    status VARCHAR,            -- finished, failed, unfinished (still running, or killed), or
                               -- damaged (its record is lost, so most of its row is null)
    started TIMESTAMPTZ,
    finished TIMESTAMPTZ,
    error VARCHAR,             -- why it failed
    settings JSON,             -- the sweep with its defaults filled in and its grids expanded
    versions JSON,             -- of the libraries that bear on the numbers
    tokens_computed BIGINT,    -- distinct prefixes, which is what the model had to run
    vectors_computed BIGINT,   -- one for each distinct read and layer
    vectors_reused BIGINT,
    probes_fitted BIGINT,
    probes_reused BIGINT,
    steps_trained BIGINT,
    model_loads BIGINT,        -- how many times whole weights were loaded; null in older runs
    files JSON                 -- of a finished run's tables, with checksums; null in older runs
);

CREATE TABLE stored.studies (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    samples INTEGER,
    prompts INTEGER,
    notes VARCHAR[]            -- what was left out of the data, and why
);

CREATE TABLE stored.models (
    sweep VARCHAR,
    run VARCHAR,
    model VARCHAR,             -- the label: the id, with @revision and +fine-tune where there is one
    base_model VARCHAR,        -- the Hub id or the folder
    revision VARCHAR,
    commit VARCHAR,            -- the Hub commit, or a hash of the folder's weights
    dtype VARCHAR,
    backend VARCHAR,
    truncate BOOLEAN,
    finetune VARCHAR,          -- lora or full; null for a model that is used as it was found
    finetune_source VARCHAR,   -- the Hub id or the folder of its weights
    finetune_commit VARCHAR,
    layers INTEGER,            -- the number of blocks, L
    width INTEGER
);

CREATE TABLE stored.prompts (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    prompt_id VARCHAR,
    dataset VARCHAR,
    example_id VARCHAR,
    group_id VARCHAR,          -- rows of a group share a split and are resampled together
    variant VARCHAR,
    side VARCHAR,              -- pos, neg or single
    split VARCHAR,             -- train, validation or test
    label INTEGER,             -- the sample's: 0 or 1, the same on both sides
    text VARCHAR,
    extra JSON                 -- the study's own columns: extra->>'hypothesis'
);

-- Says which stored vector a prompt has. A key can be in several shards; a run names just one.
CREATE TABLE stored.reads (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
    prompt_id VARCHAR,
    dataset VARCHAR,
    example_id VARCHAR,
    variant VARCHAR,
    side VARCHAR,
    position VARCHAR,
    token INTEGER,             -- counted from 0 where every token is read, and otherwise null
    key VARCHAR,
    shard VARCHAR,             -- relative to the store
    layers INTEGER[]           -- those to take from this shard
);

CREATE TABLE stored.probes (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
    probe_id VARCHAR,
    dataset VARCHAR,
    method VARCHAR,
    recipe VARCHAR,
    trained_on VARCHAR,
    position VARCHAR,          -- null, like layer and direction, for the model's own answer
    layer INTEGER,
    seed INTEGER,              -- the random start that won, for methods that have them
    penalty DOUBLE,            -- the one that won, for methods that choose one
    direction FLOAT[],         -- for the pos side of a pair
    bias DOUBLE,
    neg_direction FLOAT[],
    neg_bias DOUBLE,
    combine VARCHAR,           -- single, sum or mean-probability; see the macros
    scale DOUBLE,
    flag VARCHAR               -- constant-input or one-class: no direction, and null metrics
);

CREATE TABLE stored.scores (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    probe_id VARCHAR,
    dataset VARCHAR,
    example_id VARCHAR,
    variant VARCHAR,
    split VARCHAR,
    label INTEGER,
    score DOUBLE               -- log-odds that the label is 1
);

CREATE TABLE stored.metrics (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
    probe_id VARCHAR,
    dataset VARCHAR,
    method VARCHAR,
    trained_on VARCHAR,
    position VARCHAR,
    layer INTEGER,
    tested_on VARCHAR,
    variant VARCHAR,
    split VARCHAR,
    metric VARCHAR,
    value DOUBLE,
    low DOUBLE,                -- low and high bound a 95% bootstrap interval over groups
    high DOUBLE,
    n INTEGER
);

-- The probes whose layers were picked on validation rows.
CREATE TABLE stored.choices (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    probe_id VARCHAR,
    chosen_by VARCHAR,
    is_main BOOLEAN            -- by the study's first rule, which metrics.chosen follows
);

CREATE TABLE stored.trials (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
    dataset VARCHAR,
    probe_id VARCHAR,          -- the reported probe of the same method, setting and layer
    method VARCHAR,
    trained_on VARCHAR,
    position VARCHAR,
    layer INTEGER,
    purpose VARCHAR,           -- restart or penalty (a start or a penalty that lost), or stability
    seed INTEGER,
    steps INTEGER,
    penalty DOUBLE,
    auroc DOUBLE,              -- on the validation rows, for a penalty
    loss DOUBLE,               -- on the training rows
    accuracy DOUBLE,           -- on the test rows, with the premise affirmed
    cosine DOUBLE              -- with the reported probe
);
