-- In double precision: large activations make float sums lose the digits that a score needs.
CREATE MACRO dot(a, b) AS list_dot_product(a::DOUBLE[], b::DOUBLE[]);

CREATE MACRO sigmoid(x) AS (1 + tanh(x / 2)) / 2;

CREATE MACRO logit(p) AS ln(p / (1 - p));

-- The log-odds that a row of `probes` whose `combine` is mean-probability gives a contrast pair.
CREATE MACRO pair_score(probe, pos, neg) AS probe.scale * logit(least(1 - 1e-6, greatest(1e-6,
    (sigmoid(dot(pos, probe.direction) + probe.bias)
        + 1 - sigmoid(dot(neg, probe.neg_direction) + probe.neg_bias)) / 2
)));
