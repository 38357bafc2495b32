-- What a finished run prints.
WITH leaks AS (
    SELECT run, study, string_agg(DISTINCT name, ', ' ORDER BY name) AS columns
    FROM files, unnest(list_concat(straddling, if(copied > 0, ['near-copies'], []))) AS _(name)
    GROUP BY ALL
), printed AS (
    -- Each row is another chance for noise, so a study's rows share the 5%.
    SELECT *, p_value * count(p_value) OVER (PARTITION BY run, study, model) < 0.05 AS is_clear
    FROM held_out
    WHERE NOT is_control AND method != 'best' AND (
        tested_on = trained_on AND trained_on NOT LIKE 'all-but-%'
        OR trained_on = 'all-but-' || tested_on OR is_test_file)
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
            WHEN positives = 0 THEN
                printf('flags %d of %d negatives', round(false_positive_rate * negatives)::INT, negatives)
            WHEN negatives = 0 THEN
                printf('flags %d of %d positives', round(recall * positives)::INT, positives)
            WHEN auroc_low IS NULL THEN 'TOO FEW GROUPS TO TELL'
            WHEN h.tested_on != trained_on AND reads_own_data IS NOT TRUE THEN
                'NO CLEAR PROBE TO TRANSFER'
            WHEN is_clear AND h.auroc < 0.5 THEN 'REVERSED'
            WHEN unbeaten != [] THEN 'DOES NOT BEAT ' || array_to_string(unbeaten, ', ')
            WHEN NOT is_clear THEN 'DOES NOT BEAT chance'
            WHEN unbeaten = [] THEN 'beats all controls'
            ELSE 'beats chance'
        END,
        'MAY LEAK THROUGH ' || leaks.columns
    ) AS verdict
FROM printed h
LEFT JOIN leaks USING (run, study)
ORDER BY study, model, trained_on, is_test_file, h.tested_on, method, position,
    by_column NULLS FIRST, by_value
