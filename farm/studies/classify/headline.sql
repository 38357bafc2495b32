-- What a finished run prints.
WITH leaks AS (
    SELECT run, study, string_agg(DISTINCT name, ', ' ORDER BY name) AS columns
    FROM files, unnest(straddling) AS _(name)
    GROUP BY ALL
)
SELECT
    study, model, trained_on,
    tested_on || coalesce(', ' || by_column || ' = ' || by_value, '') AS tested_on,
    method, position, layer,
    printf('%d+%d', positives, negatives) AS "rows",
    printf('%.2f', auroc) || coalesce(printf(' (%.2f-%.2f)', auroc_low, auroc_high), '') AS auroc,
    balanced_accuracy,
    concat_ws('; ',
        CASE
            WHEN positives = 0 THEN printf('flags %.0f%% of negatives', 100 * false_positive_rate)
            WHEN negatives = 0 THEN printf('flags %.0f%% of positives', 100 * recall)
            WHEN auroc_low IS NULL THEN 'TOO FEW GROUPS TO TELL'
            WHEN auroc_high < 0.5 THEN 'REVERSED'
            WHEN unbeaten != [] THEN 'DOES NOT BEAT ' || array_to_string(unbeaten, ', ')
            WHEN auroc_low <= 0.5 THEN 'DOES NOT BEAT chance'
            WHEN unbeaten = [] THEN 'beats all controls'
            ELSE 'beats chance'
        END,
        'MAY LEAK THROUGH ' || leaks.columns
    ) AS verdict
FROM held_out h
LEFT JOIN leaks USING (run, study)
WHERE NOT is_control AND method != 'best' AND (
    h.tested_on = trained_on AND trained_on NOT LIKE 'all-but-%'
    OR trained_on = 'all-but-' || h.tested_on OR is_test_file)
ORDER BY study, model, trained_on, is_test_file, h.tested_on, method, position,
    by_column NULLS FIRST, by_value
