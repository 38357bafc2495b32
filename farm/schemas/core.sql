-- The tables that any run writes, as Parquet under runs/<run>/<table>/, and their views.
-- A table that does not declare `run` starts with the columns sweep, run, study and model.
-- A table with no view of its name gets a plain one. Query the views, and not the tables.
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
    same_as VARCHAR,           -- an earlier run with the same results, whose files it uses
    study_sql VARCHAR[],       -- the tables and views of its studies from outside the package
    files JSON                 -- of a finished run's tables, with checksums; null in older runs
);

-- Each study's size, and what was left out of its data.
-- Key: run, study
CREATE TABLE stored.studies (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    samples INTEGER,
    prompts INTEGER,
    notes VARCHAR[]            -- what was left out of the data, and why
);

-- The models, with the exact weights and the way they were run.
-- Key: run, model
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
    prompt_id VARCHAR,
    dataset VARCHAR,
    example_id VARCHAR,
    variant VARCHAR,
    side VARCHAR,
    position VARCHAR,
    token INTEGER,             -- only from version 0.1.0, which gave each token a key of its own
    key VARCHAR,
    shard VARCHAR,             -- relative to the store
    layers INTEGER[]           -- those to take from this shard
);

CREATE TABLE stored.fit_inputs (
    input_key VARCHAR          -- a hash of a layer and of the keys of its training vectors
);

-- Frozen probes, whose biases hold the training means, and the baselines.
-- Key: probe_id
CREATE TABLE stored.probes (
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
    combine VARCHAR,           -- single, sum or mean-probability, as in the macros; or, for a
                               -- probe that pools over tokens, its method
    scale DOUBLE,
    window_size INTEGER,       -- in tokens, for the rolling methods
    tensors STRUCT(name VARCHAR, shape INTEGER[], data FLOAT[])[],  -- of an attention probe
    flag VARCHAR               -- constant-input or one-class: no direction, and null metrics
);

-- Each probe's log-odds for each sample in each variant.
-- Key: probe_id, dataset, example_id, variant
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
    low DOUBLE,                -- low and high bound a 95% interval; null below 20 groups
    high DOUBLE,
    n INTEGER
);

CREATE TABLE stored.prompt_formats (
    probe_id VARCHAR,
    dataset VARCHAR,           -- one that the probe was trained on
    form JSON,                 -- the column or template that gave its texts
    answer_template VARCHAR,
    answers VARCHAR[]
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

-- Fits that are not reported as probes: losing restarts and penalties, and seed-stability fits.
-- Key: probe_id, purpose, seed, steps, penalty, window_size
CREATE TABLE stored.trials (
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
    window_size INTEGER,
    auroc DOUBLE,              -- on the validation rows, where those made the choice
    loss DOUBLE,               -- on the training rows
    accuracy DOUBLE,           -- on the test rows, with the premise affirmed
    cosine DOUBLE              -- with the reported probe
);

-- Every run, finished or not, with what it computed and what it reused.
-- Key: run
CREATE VIEW runs AS
SELECT * EXCLUDE (files, study_sql) REPLACE (settings::JSON AS settings, versions::JSON AS versions)
FROM stored.runs;

-- The folders under fits/ that a run has used, which pruning keeps.
-- Key: run, study, model, input_key
CREATE VIEW fit_inputs AS
SELECT DISTINCT * FROM stored.fit_inputs;

-- Every text that a model read, with its split and label.
-- Key: prompt_id
CREATE VIEW prompts AS
SELECT * REPLACE (extra::JSON AS extra) FROM stored.prompts;

-- The residual stream of each prompt. Layer l is the output of block l, before any final norm.
-- Key: prompt_id, model, position, token, layer
CREATE VIEW activations AS
SELECT
    r.sweep, r.run, r.study, r.prompt_id, r.model, r.dataset, r.example_id, r.variant, r.side,
    r.position, coalesce(v.token, r.token) AS token, v.layer, v.vector
FROM stored.vectors v
JOIN stored.reads r ON v.file = store_file(r.shard) AND v.key = r.key
WHERE list_contains(r.layers, v.layer);

-- Accuracy and AUROC with intervals. `chosen` marks the layers that a study picked.
-- Key: probe_id, tested_on, variant, split, metric
CREATE VIEW metrics AS
SELECT *, probe_id IN (SELECT probe_id FROM stored.choices WHERE is_main) AS chosen
FROM stored.metrics;

-- The cosine between a method's directions at two layers.
-- Key: probe_id, other_layer
CREATE VIEW cosines AS
WITH fitted AS (
    SELECT *, sqrt(dot(direction, direction)) AS length FROM stored.probes
    -- A pair probe with two unrelated halves has no one direction.
    WHERE direction IS NOT NULL AND method NOT LIKE '%-pair'
)
SELECT
    sweep, run, study, model, dataset, a.probe_id, method, trained_on, position,
    a.layer, b.layer AS other_layer,
    dot(a.direction, b.direction) / (a.length * b.length) AS cosine
FROM fitted a
JOIN fitted b USING (sweep, run, study, model, dataset, method, trained_on, position);
