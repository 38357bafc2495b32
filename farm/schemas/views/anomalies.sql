-- Quirky: how well a probe's scores over the layers tell Bob's hard rows from Alice's.
-- Key: run, study, model, method, detector
CREATE VIEW anomalies AS
SELECT t.*, q.templates, q.finetune, q.is_quirky
FROM stored.anomalies t
JOIN stored.quirkiness q USING (run, study, model);
