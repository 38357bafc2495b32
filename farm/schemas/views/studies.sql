-- Each study's size, and what was left out of its data.
-- Key: run, study
CREATE VIEW studies AS
SELECT * FROM stored.studies;
