-- Classify: rows on the first two principal components of a chosen layer.
-- Key: run, study, model, position, dataset, example_id
CREATE VIEW projections AS
SELECT * FROM stored.projections;
