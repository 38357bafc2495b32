-- Each probe's log-odds for each sample in each variant.
-- Key: probe_id, dataset, example_id, variant
CREATE VIEW scores AS
SELECT * FROM stored.scores;
