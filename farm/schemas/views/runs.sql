-- Every run, finished or not, with what it computed and what it reused.
-- Key: run
CREATE VIEW runs AS
SELECT * EXCLUDE (files) REPLACE (settings::JSON AS settings, versions::JSON AS versions)
FROM stored.runs;
