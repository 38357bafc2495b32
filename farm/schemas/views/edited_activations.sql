-- The residual stream of each prompt under each edit.
-- Key: prompt_id, edit_id, position, layer
CREATE VIEW edited_activations AS
SELECT
    r.sweep, r.run, r.study, r.prompt_id, r.edit_id, r.model, r.dataset, r.example_id, r.variant,
    r.side, r.position, v.layer, v.vector
FROM stored.edited_vectors v
JOIN stored.edited_reads r ON v.file = store_file(r.shard) AND v.key = r.key
WHERE list_contains(r.layers, v.layer);
