-- Accuracy and AUROC with intervals. `chosen` marks the layers that a study picked.
-- Key: probe_id, tested_on, variant, split, metric
CREATE VIEW metrics AS
SELECT *, probe_id IN (SELECT probe_id FROM stored.choices WHERE is_main) AS chosen
FROM stored.metrics;
