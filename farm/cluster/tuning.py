"""Has an actor fine-tune a model, and replaces the actor if it dies."""

from collections.abc import Sequence

from farm.cluster.actors import Trainer
from farm.cluster.fleet import ATTEMPTS
from farm.cluster.placement import DEATHS, Placement
from farm.cluster.progress import Progress
from farm.errors import FarmError, first_line
from farm.models.passes import Pass
from farm.pipeline.tuning import TuningPlan
from farm.store.folder import Folder


async def tune(
    folder: Folder,
    plan: TuningPlan,
    samples: Sequence[Pass],
    placement: Placement,
    progress: Progress,
) -> int:
    """Sees that the store has the plan's weights, and says how many steps that took."""
    taken = reached = deaths = 0
    if not plan.is_stored(folder):
        progress.expect("fine-tune", plan.schedule.steps)
    while not plan.is_stored(folder):
        try:
            with placement.actor(Trainer) as actor:
                device = await actor.load.remote(folder, placement, plan, samples)
                progress.say(
                    f"Trainer: {plan.base.label} is loaded in {plan.base.dtype} on {device}"
                )
                step = 0
                while step < plan.schedule.steps:
                    step = await actor.advance.remote()
                    taken += 1
                    if step > reached:
                        progress.done("fine-tune", step - reached)
                        reached, deaths = step, 0
        except DEATHS as error:
            if (deaths := deaths + 1) == ATTEMPTS:
                raise FarmError(
                    f"The trainer of {plan.base.label} died {ATTEMPTS} times in a row "
                    f"({first_line(error)}). Check its memory; a new run resumes its last save."
                ) from error
    return taken
