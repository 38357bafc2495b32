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
