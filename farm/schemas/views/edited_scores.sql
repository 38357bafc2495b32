-- Each probe's log-odds for each sample under each edit.
-- Key: probe_id, edit_id, dataset, example_id, variant
CREATE VIEW edited_scores AS
SELECT * FROM stored.edited_scores;
