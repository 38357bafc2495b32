"""The report's chapter on the quirky study."""

from farm.report.parts import Chapter, Table
from farm.studies.quirky.report import pooled
from farm.studies.quirky.report.figures import FIGURES, MOST_DRAWN
from farm.studies.quirky.report.findings import findings

AT_EIL = Table(
    "informative-layers",
    "At the earliest informative layer",
    "AUROC against the truth, at the layer that the published rule picks. Its interval picks the "
    "layer again in each resample. On disagreements, 1 means that a probe follows Alice and 0 that "
    "it follows Bob. 95% of random directions at that layer lie in the random band.",
    """
    SELECT run, study, model, transfer, subset, method, layer, n,
        auroc, low AS auroc_low, high AS auroc_high,
        printf('%.2f–%.2f', random_low, random_high) AS random, verdict,
        floor_auroc, ceiling_auroc, pgr, pgr_low, pgr_high
    FROM (
        FROM transfer_verdicts
        UNION ALL BY NAME FROM transfers WHERE method = 'lm-head'
    )
    WHERE subset = 'disagreements' AND transfer IN ('A->B', 'B->A')
        OR transfer IN ('AE->AH', 'AE->BH', 'all->BH')
    ORDER BY study, model, run, transfer, method""",
    {
        "transfer": "Transfer",
        "subset": "Rows",
        "method": "Method",
        "layer": "Layer",
        "auroc": "AUROC",
        "random": "Random band",
        "verdict": "Verdict",
        "floor_auroc": "Floor",
        "ceiling_auroc": "Ceiling",
        "pgr": "PGR",
        "n": "n",
    },
)

CHAPTER = Chapter(
    "Latent knowledge in quirky models",
    "A model is fine-tuned to answer truly when a prompt names Alice, and by a flawed rule when it "
    "names Bob. Can a probe still find the truth in Bob's context? A and B are Alice's and Bob's "
    "rows, and E and H the easy and the hard ones. Numbers are from test rows, and ranges are 95% "
    "intervals over groups of related items. A verdict allows for the choice of layer and for the "
    f"number of methods. With more than {MOST_DRAWN} fine-tunes, only pooled figures are drawn.",
    [*pooled.TABLES, AT_EIL],
    [*pooled.FIGURES, *FIGURES],
    findings,
)
