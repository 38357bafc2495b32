-- Truth judgment: how far moving a premise moves its hypothesis.
-- Key: edit_id, probe_id, label
CREATE VIEW interventions AS
SELECT * FROM stored.interventions;
