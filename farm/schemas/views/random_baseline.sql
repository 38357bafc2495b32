-- Quirky: quantiles of the AE->BH AUROC of random directions.
-- Key: run, study, model, layer, quantile
CREATE VIEW random_baseline AS
SELECT t.*, q.templates, q.finetune, q.is_quirky
FROM stored.random_baseline t
JOIN stored.quirkiness q USING (run, study, model);
