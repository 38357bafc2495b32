"""What the model pool needs of a worker, and of the tasks that it runs."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from farm.models.model import Model
from farm.pipeline.resources import Placement

if TYPE_CHECKING:
    from farm.models.reference import CheckPrompts
    from farm.store.storage import Storage


class WorkerDiedError(Exception):
    after_progress = False
    """Whether the task that it ended had got further than before."""


class NodeLeftOutError(Exception):
    """A worker was placed on a node that cannot be used, and that no later worker will get."""


@dataclass(frozen=True)
class ReplicaSpec:
    """What a request runs on. `role` names the worker in messages."""

    role: str
    storage: "Storage"
    model: Model
    check_prompts: "CheckPrompts"
    placement: Placement
    needs_weights: bool = True
    """If not, any worker with the same resources will do, and keeps what it has loaded."""


class Worker(Protocol):
    """A process that runs a model. Any call may raise `WorkerDiedError`."""

    async def ready(self) -> None:
        """Returns once it has its resources, which may be never, and can take calls."""

    async def open(self, spec: ReplicaSpec) -> tuple[int, str]:
        """Switches to the spec's model. Returns how many loads that took, and its device's name."""

    def computing(self, spec: ReplicaSpec) -> AbstractAsyncContextManager[None]:
        """Holds whatever it needs only while it is busy."""

    def stop(self) -> None: ...


AnyWorker = TypeVar("AnyWorker", bound=Worker)
Remainder = Callable[[], Awaitable[None]]
Task = Callable[[AnyWorker], Awaitable[Remainder | None]]
"""Returns once the worker can take another task, with the remainder of this one to wait for."""
