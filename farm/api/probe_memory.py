"""Refuses a study whose probes would fit on no node, before any compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from farm.errors import FarmError
from farm.models.model import Model
from farm.pipeline.driver import StudyJob
from farm.pipeline.dry_run import DryRun
from farm.pipeline.parking import unparked
from farm.pipeline.probe_costs import ProbeMemory
from farm.requests import ProbeLayer, Scope


@dataclass
class MemoryCheck(DryRun):
    study: str
    node_bytes: float | None

    def probe(self, request: ProbeLayer[Any], model: Model) -> None:
        least = ProbeMemory.of(request, model.checkpoint.width).least
        if self.node_bytes and least > self.node_bytes:
            raise FarmError(
                f"{self.study}: probing a layer of {model.label} takes at least {decimal(least)} "
                f"of memory, and the largest node offers {decimal(int(self.node_bytes))}. Use "
                "fewer rows, a position with fewer tokens, or a larger node."
            )


def refuse_oversized_probes(jobs: Sequence[StudyJob], node_bytes: int | None) -> None:
    for job in (job for job in jobs if node_bytes and not job.is_survey):
        # Following the rounds takes time, which is spared if a vector of every token would fit.
        tokens, width = job.tokens, job.model.checkpoint.width
        if ProbeMemory.of_shapes(tokens, width, (tokens, width)).least > (node_bytes or 0):
            with unparked(job.study):
                rounds = job.study.rounds(Scope("", "", job.study.name), job.model)
                others = {name: (j.model, j.tokenizer) for name, j in job.others.items()}
                check = MemoryCheck(job.study.name, node_bytes)
                check.follow(rounds, job.model, job.tokenizer, others)
