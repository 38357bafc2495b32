-- Quirky: whether each fine-tuned model answers as the character that is named.
-- Key: run, study, model
CREATE VIEW quirkiness AS
SELECT * FROM stored.quirkiness;
