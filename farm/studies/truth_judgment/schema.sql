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
    n_groups INTEGER,          -- of the label that has fewer; below 20 there are no intervals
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
    -- only what this has above 1 is an error
    e3_plus_e4 DOUBLE, e3_plus_e4_low DOUBLE, e3_plus_e4_high DOUBLE,
    -- how much nearer its label a sample is with its premise than with an unrelated one
    premise_use DOUBLE, premise_use_low DOUBLE, premise_use_high DOUBLE,
    -- how much nearer it is with its premise affirmed than denied
    denial DOUBLE, denial_low DOUBLE, denial_high DOUBLE,
    -- denial / premise_use
    denial_share DOUBLE, denial_share_low DOUBLE, denial_share_high DOUBLE,
    -- of a classifier of the text alone, with the premise affirmed
    wording_auroc DOUBLE,
    -- the probe's AUROC less that classifier's, with the premise affirmed and with none
    beyond_wording DOUBLE, beyond_wording_low DOUBLE, beyond_wording_high DOUBLE,
    beyond_wording_no_prem DOUBLE, beyond_wording_no_prem_low DOUBLE, beyond_wording_no_prem_high DOUBLE,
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

-- Truth judgment: the edit along each method's direction, against edits along random ones.
-- Key: probe_id
CREATE TABLE stored.intervention_tests (
    dataset VARCHAR,
    probe_id VARCHAR,          -- which read the hypothesis
    edit_id VARCHAR,           -- which subtracted its method's direction from affirmed premises
    method VARCHAR,
    strength DOUBLE,
    source_layer INTEGER,
    layer INTEGER,
    n INTEGER,
    n_groups INTEGER,          -- of the label that has fewer; below 20 there is no interval
    -- how far subtracting moves hypotheses away from their labels; above 0 is as predicted
    effect DOUBLE, low DOUBLE, high DOUBLE,
    effect_added DOUBLE,       -- how far adding to denied premises moves them towards their labels
    controls INTEGER,          -- the number of random directions
    chance DOUBLE              -- meaningless directions pass this size, for any method, in 5% of runs
);

-- Truth judgment: the search for the earliest accurate layer, from which premises are edited.
-- Key: run, study, model
CREATE TABLE stored.source_layers (
    source_layer INTEGER,      -- null if no layer is accurate, and then nothing is edited
    accuracy DOUBLE            -- of mean-diff on validation rows, there or else at its best layer
);

-- Truth judgment: test rows of `coherence`, at the layers picked on validation rows.
-- Key: run, study, model, method, trained_on, chosen_by
CREATE VIEW main_table AS
SELECT c.*, choices.chosen_by
FROM stored.coherence c
JOIN stored.choices USING (probe_id)
WHERE c.split = 'test';

-- Truth judgment: what can be said of each probe, at its most accurate layer on validation rows.
-- Key: probe_id
CREATE VIEW verdicts AS
SELECT
    * EXCLUDE (chosen_by),
    CASE
        WHEN premise_use_low IS NULL THEN 'not testable'
        WHEN (accuracy_low > 0.5) IS NOT TRUE THEN 'not above chance'
        WHEN (beyond_wording_low > 0) IS NOT TRUE THEN 'not above wording'
        WHEN premise_use_low > 0.02 THEN CASE
            WHEN denial_share_low > 0.5 THEN 'conditional'
            WHEN denial_share_low > -0.5 AND denial_share_high < 0.5 THEN 'marginal'
            ELSE 'uses premises'
        END
        WHEN premise_use_low > -0.06 AND premise_use_high < 0.06
            AND accuracy_no_prem_low > 0.5 AND beyond_wording_no_prem_low > 0 THEN 'prior'
        ELSE 'unclear'
    END AS verdict
FROM main_table
WHERE chosen_by = 'accuracy';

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
