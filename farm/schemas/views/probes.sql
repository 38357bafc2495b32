-- Frozen probes, whose biases hold the training means, and the baselines.
-- Key: probe_id
CREATE VIEW probes AS
SELECT * FROM stored.probes;
