-- Classify: the files that were read, and how their rows became texts.
-- Key: run, study, dataset
CREATE VIEW files AS
SELECT DISTINCT * EXCLUDE (model) REPLACE (form::JSON AS form) FROM stored.files;
