-- The tables of edited passes, which no view of clean ones reads.

-- The edits that were made to the residual stream.
-- Key: edit_id
CREATE TABLE stored.edits (
    edit_id VARCHAR,
    name VARCHAR,              -- the study's; for a premise edit, the method
    kind VARCHAR,              -- add, project-out or reflect
    layers INTEGER[],
    span VARCHAR,              -- the named part of a prompt that is edited; null for all of it
    tokens VARCHAR,            -- all of that part's tokens, or the last
    strength DOUBLE,
    direction FLOAT[],
    centre FLOAT[]             -- the origin of project-out and reflect; null for 0
);

CREATE TABLE stored.edited_reads AS SELECT *, NULL::VARCHAR AS edit_id FROM stored.reads;

-- Each probe's log-odds for each sample under each edit.
-- Key: probe_id, edit_id, dataset, example_id, variant
CREATE TABLE stored.edited_scores AS SELECT
    *,
    NULL::VARCHAR AS edit_id,
    NULL::DOUBLE AS score_raw,   -- centred on the clean run's means, where score has its own
    NULL::DOUBLE AS score_clean  -- without the edit, and centred on the samples that were edited
FROM stored.scores;

-- The residual stream of each prompt under each edit.
-- Key: prompt_id, edit_id, position, token, layer
CREATE VIEW edited_activations AS
SELECT
    r.sweep, r.run, r.study, r.prompt_id, r.edit_id, r.model, r.dataset, r.example_id, r.variant,
    r.side, r.position, v.token, v.layer, v.vector
FROM stored.edited_vectors v
JOIN stored.edited_reads r ON v.file = store_file(r.shard) AND v.key = r.key
WHERE list_contains(r.layers, v.layer);
