-- The models, with the exact weights and the way they were run.
-- Key: run, model
CREATE VIEW models AS
SELECT * FROM stored.models;
