-- Classify: each chosen probe against each control, on test rows.
-- Key: probe_id, tested_on, control
CREATE VIEW controls AS
SELECT c.*, p.method, p.trained_on, p.position, p.layer, c.margin_low > 0 AS beats
FROM stored.controls c
JOIN stored.probes p USING (probe_id);
