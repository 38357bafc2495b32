-- Fits that are not reported as probes: losing restarts and penalties, and seed-stability fits.
-- Key: probe_id, purpose, seed, steps, penalty
CREATE VIEW trials AS
SELECT * FROM stored.trials;
