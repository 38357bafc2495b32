-- The tables of edited passes, which no view of clean ones reads.

CREATE TABLE stored.edits (
    sweep VARCHAR,
    run VARCHAR,
    study VARCHAR,
    model VARCHAR,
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

CREATE TABLE stored.edited_scores AS SELECT
    *,
    NULL::VARCHAR AS edit_id,
    NULL::DOUBLE AS score_raw,   -- centred on the clean run's means, where score has its own
    NULL::DOUBLE AS score_clean  -- without the edit, and centred on the samples that were edited
FROM stored.scores;
