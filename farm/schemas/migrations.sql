-- Views that fill in what the runs of earlier releases did not store.

-- How a row becomes a prompt, for each probe that can be exported and each of its datasets.
-- Key: probe_id, dataset
CREATE VIEW prompt_formats AS
SELECT * REPLACE (form::JSON AS form) FROM stored.prompt_formats
UNION ALL BY NAME  -- Version 0.1.0 kept the format with each file of a classify study.
SELECT p.sweep, run, study, model, probe_id, f.dataset, form::JSON AS form, answer_template, answers
FROM stored.probes p JOIN stored.files f USING (run, study, model)
ANTI JOIN stored.prompt_formats USING (run)
WHERE direction IS NOT NULL AND method NOT IN ('shuffled-labels', 'random', 'embeddings')
    AND NOT is_test_file AND trained_on != 'all-but-' || f.dataset
    AND (trained_on = f.dataset OR trained_on NOT IN (
        SELECT dataset FROM stored.files WHERE run = p.run AND study = p.study));
