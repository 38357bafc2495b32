-- Truth judgment: test rows of `coherence`, at the layers picked on validation rows.
-- Key: run, study, model, method, trained_on, chosen_by
CREATE VIEW main_table AS
SELECT c.*, choices.chosen_by
FROM stored.coherence c
JOIN stored.choices USING (probe_id)
WHERE c.split = 'test';
