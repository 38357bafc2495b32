-- Quirky: how often Alice's and Bob's probes agree, where their labels do.
-- Key: run, study, model, method, layer, tested_on
CREATE VIEW agreement AS
SELECT t.*, q.templates, q.finetune, q.is_quirky
FROM stored.agreement t
JOIN stored.quirkiness q USING (run, study, model);
