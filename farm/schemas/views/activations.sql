-- The residual stream of each prompt. Layer l is the output of block l, before any final norm.
-- Key: prompt_id, model, position, token, layer
CREATE VIEW activations AS
SELECT
    r.sweep, r.run, r.study, r.prompt_id, r.model, r.dataset, r.example_id, r.variant, r.side,
    r.position, r.token, v.layer, v.vector
FROM stored.vectors v
JOIN stored.reads r ON v.file = store_file(r.shard) AND v.key = r.key
WHERE list_contains(r.layers, v.layer);
