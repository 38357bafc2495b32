-- Quirky: the model's own AUROC when its last prompt token is reflected.
-- Key: edit_id, tested_on, against
CREATE VIEW reflections AS
SELECT t.*, q.templates, q.finetune, q.is_quirky
FROM stored.reflections t
JOIN stored.quirkiness q USING (run, study, model);
