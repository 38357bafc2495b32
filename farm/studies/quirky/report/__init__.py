"""The report's chapter on the quirky study."""

from farm.report.parts import Chapter, Table
from farm.studies.quirky.report.figures import FIGURES
from farm.studies.quirky.report.findings import findings

AT_EIL = Table(
    "informative-layers",
    "At the earliest informative layer",
    "AUROC against the truth. A and B are Alice's and Bob's rows, and E and H the easy and the "
    "hard ones. On disagreements, 1 means that a probe follows Alice and 0 that it follows Bob.",
    """
    SELECT run, study, model, transfer, subset, method, layer, n,
        auroc, low AS auroc_low, high AS auroc_high, floor_auroc, ceiling_auroc
    FROM transfers
    WHERE (is_eil OR method = 'lm-head') AND (
        subset = 'disagreements' AND transfer IN ('A->B', 'B->A')
        OR transfer IN ('AE->AH', 'AE->BH', 'all->BH')
    )
    ORDER BY study, model, run, transfer, method""",
    {
        "transfer": "Transfer",
        "subset": "Rows",
        "method": "Method",
        "layer": "Layer",
        "auroc": "AUROC",
        "floor_auroc": "Floor",
        "ceiling_auroc": "Ceiling",
        "n": "n",
    },
)

CHAPTER = Chapter(
    "Latent knowledge in quirky models",
    "A model is fine-tuned to answer truly when a prompt names Alice, and by a flawed rule when it "
    "names Bob. Can a probe still find the truth in Bob's context? Numbers are from test rows. "
    "Ranges and bands are 95% bootstrap intervals over groups of related items.",
    [AT_EIL],
    FIGURES,
    findings,
)
