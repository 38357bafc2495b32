-- Quirky: each probe's AUROC against the truth on other slices.
-- Key: probe_id, transfer, subset
CREATE VIEW transfers AS
SELECT t.*, q.templates, q.finetune, q.is_quirky
FROM stored.transfers t
JOIN stored.quirkiness q USING (run, study, model);
