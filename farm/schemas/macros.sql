-- In double precision: large activations make float sums lose the digits that a score needs.
CREATE MACRO dot(a, b) AS list_dot_product(a::DOUBLE[], b::DOUBLE[]);

CREATE MACRO sigmoid(x) AS (1 + tanh(x / 2)) / 2;

CREATE MACRO logit(p) AS ln(p / (1 - p));

-- The log-odds that a row of `probes` gives a vector; null for a probe of pairs.
CREATE MACRO single_score(probe, vector) AS CASE probe.combine
    WHEN 'single' THEN probe.scale * (dot(vector, probe.direction) + probe.bias)
END;

-- The log-odds that a row of `probes` gives a contrast pair; null for a probe of single vectors.
CREATE MACRO pair_score(probe, pos, neg) AS probe.scale * CASE probe.combine
    WHEN 'sum' THEN
        dot(pos, probe.direction) + probe.bias + dot(neg, probe.neg_direction) + probe.neg_bias
    WHEN 'mean-probability' THEN logit(least(1 - 1e-6, greatest(1e-6,
        (sigmoid(dot(pos, probe.direction) + probe.bias)
            + 1 - sigmoid(dot(neg, probe.neg_direction) + probe.neg_bias)) / 2
    )))
END;

-- The performance gap recovered: an aggregate that pools its rows before it divides.
-- A row in which any of the three is null counts in none.
CREATE MACRO pgr(auroc, floor_auroc, ceiling_auroc) AS
    avg(auroc - floor_auroc + 0 * ceiling_auroc)
        / nullif(avg(ceiling_auroc - floor_auroc + 0 * auroc), 0);
