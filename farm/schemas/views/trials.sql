-- Fits that are not reported as probes: losing restarts, and seed-stability fits.
-- Key: probe_id, purpose, seed, steps
CREATE VIEW trials AS
SELECT * FROM stored.trials;
