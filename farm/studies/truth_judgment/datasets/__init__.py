"""The study's datasets."""

from collections import Counter
from dataclasses import replace

from farm.errors import FarmError
from farm.prompts import SPLITS
from farm.studies.truth_judgment.datasets import entailment_bank, geography, snli
from farm.studies.truth_judgment.samples import Source
from farm.studies.truth_judgment.settings import TruthJudgmentSettings

DEFAULT_SAMPLES = 1250
FEWEST_IN_A_SPLIT = 2
"""With each label, in each split. Fewer give no interval."""


def load(settings: TruthJudgmentSettings) -> Source:
    """Loads the samples that a study asks for."""
    count = settings.samples or DEFAULT_SAMPLES
    if settings.dataset == ("geography",):
        source = geography.load(count)
    elif settings.dataset == ("snli",):
        source = snli.load(count, settings.path)
    else:
        source = entailment_bank.load(settings.path, settings.arc_path)
    samples = source.samples[:count]
    if settings.samples and len(samples) < settings.samples:
        raise FarmError(
            f"{settings.name}: {settings.samples:,} samples are asked for, but its data gives "
            f"{len(samples):,}. Lower `samples`, or leave it out."
        )
    groups = Counter(cell[:2] for cell in {(s.split, s.label, s.group_id) for s in samples})
    for split in SPLITS:
        for label in (0, 1):
            if groups[split, label] < FEWEST_IN_A_SPLIT:
                raise FarmError(
                    f"{settings.name}: too few samples. Of {len(samples):,}, the {split} split "
                    f"gets {groups[split, label]} group(s) with label {label}, and needs "
                    f"{FEWEST_IN_A_SPLIT}. Use more samples."
                )
    return replace(source, samples=samples)
