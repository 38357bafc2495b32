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
