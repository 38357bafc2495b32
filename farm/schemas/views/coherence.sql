-- Truth judgment: how premises move each probe, on each split.
-- Key: probe_id, split
CREATE VIEW coherence AS
SELECT * FROM stored.coherence;
