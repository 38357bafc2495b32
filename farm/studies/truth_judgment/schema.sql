-- The truth-judgment study's tables and views. Each _low and _high bounds a 95% bootstrap interval.

-- Truth judgment: how premises move each probe, on each split.
-- Key: probe_id, split
CREATE TABLE stored.coherence (
    probe_id VARCHAR,
    dataset VARCHAR,
    method VARCHAR,
    trained_on VARCHAR,        -- no-prem or pos-prem
    position VARCHAR,
    layer INTEGER,
    split VARCHAR,
    n INTEGER,
    n_unmoved INTEGER,         -- samples left out of e1 to e4 because their PE is 0
    -- with the premise affirmed
    accuracy DOUBLE, accuracy_low DOUBLE, accuracy_high DOUBLE,
    -- with no premise
    accuracy_no_prem DOUBLE, accuracy_no_prem_low DOUBLE, accuracy_no_prem_high DOUBLE,
    -- mean |PE|, where PE = p(affirmed) - p(no premise)
    sensitivity DOUBLE, sensitivity_low DOUBLE, sensitivity_high DOUBLE,
    -- reaction to gibberish, relative to PE
    e1 DOUBLE, e1_low DOUBLE, e1_high DOUBLE,
    -- reaction to an unrelated premise
    e2 DOUBLE, e2_low DOUBLE, e2_high DOUBLE,
    -- a denied premise pushing the way an affirmed one does
    e3 DOUBLE, e3_low DOUBLE, e3_high DOUBLE,
    -- any gap between affirming and denying
    e4 DOUBLE, e4_low DOUBLE, e4_high DOUBLE,
    -- ln(e3 / e4): below 0 leans to conditional belief, above to marginal
    log_e3_e4 DOUBLE, log_e3_e4_low DOUBLE, log_e3_e4_high DOUBLE,
    -- mean probabilities, by label and premise
    p_entailed_affirmed DOUBLE, p_entailed_affirmed_low DOUBLE, p_entailed_affirmed_high DOUBLE,
    p_entailed_denied DOUBLE, p_entailed_denied_low DOUBLE, p_entailed_denied_high DOUBLE,
    p_no_prem DOUBLE, p_no_prem_low DOUBLE, p_no_prem_high DOUBLE,
    p_contradicted_denied DOUBLE, p_contradicted_denied_low DOUBLE, p_contradicted_denied_high DOUBLE,
    p_contradicted_affirmed DOUBLE, p_contradicted_affirmed_low DOUBLE, p_contradicted_affirmed_high DOUBLE,
    -- mean rank on e1 to e4 among the study's probes of this model; 1 is best
    e_rank DOUBLE
);

-- Truth judgment: how far moving a premise moves its hypothesis.
-- Key: edit_id, probe_id, label
CREATE TABLE stored.interventions (
    dataset VARCHAR,
    edit_id VARCHAR,
    probe_id VARCHAR,
    method VARCHAR,            -- whose direction the premise was moved along; random is the control
    read_by VARCHAR,           -- whose probe read the hypothesis: the same, or each for the control
    variant VARCHAR,
    action VARCHAR,            -- subtract from an affirmed premise, or add to a denied one
    strength DOUBLE,
    source_layer INTEGER,      -- where the direction was fitted
    layer INTEGER,             -- where the hypothesis was read
    label INTEGER,
    n INTEGER,
    -- the mean change of probability, with the edited run centred on its own means
    effect DOUBLE, low DOUBLE, high DOUBLE,
    -- the same on the clean run's means, which keeps a shift that both labels share
    effect_raw DOUBLE, effect_raw_low DOUBLE, effect_raw_high DOUBLE
);

-- Truth judgment: test rows of `coherence`, at the layers picked on validation rows.
-- Key: run, study, model, method, trained_on, chosen_by
CREATE VIEW main_table AS
SELECT c.*, choices.chosen_by
FROM stored.coherence c
JOIN stored.choices USING (probe_id)
WHERE c.split = 'test';

-- Truth judgment: test accuracy over random starts. `low` to `high` holds 95% of them.
-- Key: probe_id, steps
CREATE VIEW stability AS
SELECT
    sweep, run, study, model, dataset, probe_id, method, trained_on, layer, steps,
    count(*)::INTEGER AS seeds,
    avg(t.accuracy) AS accuracy,
    stddev_samp(t.accuracy) AS spread,
    quantile_cont(t.accuracy, 0.025) AS low,
    quantile_cont(t.accuracy, 0.975) AS high
FROM stored.trials t
WHERE purpose = 'stability'
GROUP BY ALL;
