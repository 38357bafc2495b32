"""Shares workers among all requests that run a model, and loads weights as seldom as it can.

A worker serves one request at a time, and keeps its weights until another model needs its room.
A job's `Hold` keeps one replica for that job's later rounds.

Nothing can deadlock. A busy worker waits only for probe tasks that are already running. A job that
holds weights either runs on those, or waits for probe tasks, which never wait for an idle worker.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from farm.errors import FarmError, first_line
from farm.models.model import Model
from farm.pipeline.resources import Placement, Room

if TYPE_CHECKING:
    from farm.models.reference import CheckPrompts
    from farm.store.storage import Storage

ATTEMPTS = 3
PATIENCE_SECONDS = 120
# After this a worker that is not a model's last goes back, for other sweeps and the autoscaler.
IDLE_SECONDS = 120
# One task runs, the next is ready to, and a third is being sent and laid out.
TASKS_AT_ONCE = 3


class WorkerDiedError(Exception):
    after_progress = False
    """Whether the task that it ended had got further than before."""


@dataclass(frozen=True)
class Demand:
    """What a request runs on. `role` names the worker in messages."""

    role: str
    folder: "Storage"
    model: Model
    samples: "CheckPrompts"
    placement: Placement


class Worker(Protocol):
    """Any call may raise `WorkerDiedError`."""

    async def ready(self) -> None:
        """Returns once it has its room, which may be never, and can take calls."""

    async def open(self, demand: Demand) -> tuple[int, str]:
        """Makes the model the one that it runs. Returns its new loads, and its device in words."""

    def computing(self, demand: Demand) -> AbstractAsyncContextManager[None]:
        """Holds whatever it needs only while it is busy."""

    def stop(self) -> None: ...


AnyWorker = TypeVar("AnyWorker", bound=Worker)
Rest = Callable[[], Awaitable[None]]
Task = Callable[[AnyWorker], Awaitable[Rest | None]]
"""Returns once the worker can take another, with whatever is left of it to wait for."""


@dataclass(eq=False)
class _Request(Generic[AnyWorker]):
    demand: Demand
    waiting: deque[Task[AnyWorker]]
    unfinished: int
    done: asyncio.Future[None]
    deaths: int = 0
    """In a row. Workers that die together, as on a lost node, count once."""
    left_out: list[str] = field(default_factory=list)
    """Why some replicas did not load."""
    told: int = 0
    """How many of those reasons the user has seen."""

    @property
    def weights(self) -> tuple[str, Room]:
        return self.demand.model.load_key, self.demand.placement.room

    def count_death(self, before: int, error: WorkerDiedError) -> None:
        self.deaths = 1 if error.after_progress else max(self.deaths, before + 1)
        if self.deaths >= ATTEMPTS:
            self.fail(
                FarmError(
                    f"A worker for {self.demand.model.label} died {ATTEMPTS} times in a row "
                    f"({first_line(error)}). Check its memory; a new run keeps finished shards "
                    "and a fine-tune's last save."
                )
            )

    def fail(self, error: BaseException) -> None:
        if not self.done.done():
            self.done.set_exception(error)


@dataclass(eq=False)
class _Slot(Generic[AnyWorker]):
    worker: AnyWorker
    room: Room
    model: Model | None = None
    """Whose weights it has, or is loading."""
    is_ready: bool = False
    is_open: bool = False
    """Whether it has loaded the model of its request."""
    is_computing: bool = False
    request: _Request[AnyWorker] | None = None
    idle_since: float = 0
    running: asyncio.Task[None] | None = None

    @property
    def weights(self) -> tuple[str, Room] | None:
        return (self.model.load_key, self.room) if self.model else None

    @property
    def is_idle(self) -> bool:
        return self.is_ready and not self.request


class Hold:
    """Keeps one replica of some weights from being evicted, once there is one."""

    def __init__(self, pool: "ModelPool[Any]") -> None:
        self._pool = pool

    def keep(self, model: Model, placement: Placement) -> None:
        """Lets go of any other weights, which might be in the room that these need."""
        self._pool.held[self] = model.load_key, placement.room
        self._pool.schedule()

    def release(self) -> None:
        self._pool.held.pop(self, None)
        self._pool.schedule()

    def __bool__(self) -> bool:
        return self in self._pool.held


class ModelPool(Generic[AnyWorker]):
    """All of its methods are for the event loop's thread."""

    def __init__(self, start: Callable[[Room], AnyWorker], say: Callable[[str], None]) -> None:
        self.loads = 0
        """How many times whole weights were loaded."""
        self.held: dict[Hold, tuple[str, Room]] = {}
        self.expects_more = True
        """Whether a job is yet to start. If none is, workers that nobody holds are stopped."""
        self._start, self._say = start, say
        self._slots: list[_Slot[AnyWorker]] = []
        self._requests: list[_Request[AnyWorker]] = []

    def start_early(self, room: Room, model: Model | None = None) -> AnyWorker:
        """A worker that no request has asked for yet. The caller has it load any `model`."""
        slot = next((s for s in self._slots if model and s.room == room and not s.model), None)
        slot = slot or self._add_slot(room)
        slot.model = model
        return slot.worker

    async def run(self, demand: Demand, tasks: Iterable[Task[AnyWorker]]) -> None:
        """Runs each task once, or again if its worker dies."""
        if not (waiting := deque(tasks)):
            return
        loop = asyncio.get_running_loop()
        request = _Request(demand, waiting, len(waiting), loop.create_future())
        self._requests.append(request)
        reminder = loop.call_later(PATIENCE_SECONDS, self._remind, request)
        try:
            self.schedule()
            await request.done
        finally:
            reminder.cancel()
            self._requests.remove(request)
            for slot in self._serving(request):
                if request.unfinished:
                    self._stop(slot)
                elif slot.running and slot.is_open and not slot.is_computing:
                    slot.running.cancel()  # It waits for CPUs, and keeps probe tasks from them.
                    self._rest(slot)
            # An autoscaler would go on adding nodes for these.
            for room in {slot.room for slot in self._slots}:
                for slot in self._starting(room)[self._wanted_in(room) :]:
                    self._stop(slot)
            self.schedule()

    def close(self) -> None:
        # Those that wait go first, or they would take the others' places.
        for slot in sorted(self._slots, key=lambda slot: slot.is_ready):
            self._stop(slot)

    def schedule(self) -> None:
        """Gives idle workers to requests, and starts or stops workers for what is left."""
        for request in self._requests:
            for slot in self._slots:
                if slot.is_idle and slot.weights == request.weights and self._backlog(request):
                    self._assign(slot, request)
        while self._load_on_a_spare():
            pass
        wanted = {r.demand.placement.room: r for r in self._requests if self._wanted(r)}
        for slot in list(self._slots):
            is_in_the_way = any(bool(room.gpus) == bool(slot.room.gpus) for room in wanted)
            if self._is_spare(slot) and (is_in_the_way or self._is_of_no_use(slot)):
                self._stop(slot)
        for room, request in wanted.items():
            # Twice what there is, so that nodes that join are taken and an autoscaler sees demand.
            ready = sum(slot.is_ready and slot.room == room for slot in self._slots)
            most = max(request.demand.placement.replicas - ready, ready, 1)
            for _ in range(min(most, self._wanted_in(room)) - len(self._starting(room))):
                self._add_slot(room)

    def _load_on_a_spare(self) -> bool:
        """For the request whose weights have the fewest replicas, on an empty worker if any."""
        spares = sorted(filter(self._is_spare, self._slots), key=lambda slot: bool(slot.model))
        for request in sorted(self._requests, key=lambda each: len(self._with(each.weights))):
            model, room = request.demand.model, request.demand.placement.room
            for slot in spares if self._wanted(request) else ():
                # vLLM does not give all of its memory back.
                is_reusable = not slot.model or "vllm" not in (slot.model.backend, model.backend)
                if slot.room == room and is_reusable:
                    self._assign(slot, request)
                    return True
        return False

    def _backlog(self, request: _Request[AnyWorker]) -> int:
        """Its tasks that no worker is about to take."""
        loading = sum(not slot.is_open for slot in self._serving(request))
        return 0 if request.done.done() else max(0, len(request.waiting) - loading)

    def _wanted(self, request: _Request[AnyWorker]) -> int:
        """How many more replicas it could use."""
        replicas, backlog = len(self._with(request.weights)), self._backlog(request)
        most = 1 if request.left_out else request.demand.placement.most_replicas
        return backlog if most is None else max(0, min(backlog, most - replicas))

    def _wanted_in(self, room: Room) -> int:
        return sum(self._wanted(r) for r in self._requests if r.demand.placement.room == room)

    def _is_spare(self, slot: _Slot[AnyWorker]) -> bool:
        others = (each for each in self._with(slot.weights) if each is not slot)
        is_held = slot.weights in self.held.values()
        return slot.is_idle and (not is_held or any(each.is_open for each in others))

    def _is_of_no_use(self, slot: _Slot[AnyWorker]) -> bool:
        rooms = {room for _, room in self.held.values()}
        is_extra = not slot.model or len(self._with(slot.weights)) > 1
        is_stale = time.monotonic() - slot.idle_since >= IDLE_SECONDS
        return (is_extra and is_stale) or (not self.expects_more and slot.room not in rooms)

    def _with(self, weights: tuple[str, Room] | None) -> list[_Slot[AnyWorker]]:
        return [slot for slot in self._slots if slot.is_ready and slot.weights == weights]

    def _serving(self, request: _Request[AnyWorker]) -> list[_Slot[AnyWorker]]:
        return [slot for slot in self._slots if slot.request is request]

    def _starting(self, room: Room) -> list[_Slot[AnyWorker]]:
        return [slot for slot in self._slots if not slot.is_ready and slot.room == room]

    def _add_slot(self, room: Room) -> _Slot[AnyWorker]:
        slot = _Slot(self._start(room), room)
        self._slots.append(slot)
        slot.running = asyncio.create_task(self._come_up(slot))
        return slot

    def _assign(self, slot: _Slot[AnyWorker], request: _Request[AnyWorker]) -> None:
        slot.request, slot.model, slot.is_open = request, request.demand.model, False
        slot.running = asyncio.create_task(self._serve(slot, request))

    def _rest(self, slot: _Slot[AnyWorker]) -> None:
        slot.request, slot.is_computing, slot.idle_since = None, False, time.monotonic()
        asyncio.get_running_loop().call_later(1.1 * IDLE_SECONDS, self.schedule)

    def _stop(self, slot: _Slot[AnyWorker]) -> None:
        # A task that fails just as it is cancelled comes here a second time.
        if slot not in self._slots:
            return
        self._slots.remove(slot)
        if slot.running and slot.running is not asyncio.current_task():
            slot.running.cancel()
        slot.worker.stop()

    async def _come_up(self, slot: _Slot[AnyWorker]) -> None:
        # A worker takes tasks only once it is up, so one that cannot be placed holds nothing back.
        before = {request: request.deaths for request in self._requests}
        try:
            await slot.worker.ready()
            slot.is_ready = True
            self._rest(slot)
        except Exception as error:
            self._stop(slot)
            for request in (r for r in before if r.demand.placement.room == slot.room):
                if not isinstance(error, WorkerDiedError):
                    request.fail(error)
                elif self._with(request.weights):
                    request.left_out.append(first_line(error))
                else:
                    request.count_death(before[request], error)
        self.schedule()

    async def _serve(self, slot: _Slot[AnyWorker], request: _Request[AnyWorker]) -> None:
        unfinished, deaths, taken = request.unfinished, request.deaths, list[Task[AnyWorker]]()
        was_alive = False
        try:
            await slot.worker.ready()
            was_alive = True
            if await self._open(slot, request) and request.waiting:
                async with slot.worker.computing(request.demand):
                    slot.is_computing = True
                    await self._feed(slot, request, taken)
            self._rest(slot)
        except Exception as raised:
            self._stop(slot)
            request.waiting.extendleft(reversed(taken))
            error = _first(raised)
            if not isinstance(error, WorkerDiedError):
                request.fail(error)
            elif was_alive:
                request.count_death(deaths if request.unfinished == unfinished else 0, error)
        if not request.unfinished and not request.done.done():
            request.done.set_result(None)
        self.schedule()

    async def _open(self, slot: _Slot[AnyWorker], request: _Request[AnyWorker]) -> bool:
        """Whether it loaded. One that cannot where others may, as offline, is left out."""
        demand = request.demand
        try:
            loads, device = await slot.worker.open(demand)
        except FarmError as error:
            if self._with(slot.weights) == [slot]:
                raise
            self._stop(slot)
            request.left_out.append(first_line(error))
            return False
        self.loads += loads
        slot.is_open = True
        how = f"is loaded in {demand.model.dtype}" if loads else "takes over a loaded replica"
        self._say(f"{demand.role}: {demand.model.label} {how} on {device}")
        return True

    async def _feed(
        self, slot: _Slot[AnyWorker], request: _Request[AnyWorker], taken: list[Task[AnyWorker]]
    ) -> None:
        async def finish(task: Task[AnyWorker], rest: Rest | None) -> None:
            if rest:
                await rest()
            taken.remove(task)
            request.unfinished, request.deaths = request.unfinished - 1, 0
            for reason in request.left_out[request.told :]:
                self._say(f"One replica is left out: {reason}.")
            request.told = len(request.left_out)

        async def lane(is_ahead: bool) -> None:
            # A worker's later tasks are never ones that another could start sooner.
            while len(request.waiting) >= (len(self._serving(request)) if is_ahead else 1):
                taken.append(task := request.waiting.popleft())
                group.create_task(finish(task, await task(slot.worker)))

        async with asyncio.TaskGroup() as group:
            for number in range(TASKS_AT_ONCE):
                group.create_task(lane(is_ahead=number > 0))

    def _remind(self, request: _Request[AnyWorker]) -> None:
        if not any(slot.is_open for slot in self._slots if slot.request):
            label, room = request.demand.model.label, request.demand.placement.room
            needs = f"{room.gpus} GPU(s)" if room.gpus else f"{room.cpus} CPU(s)"
            self._say(f"A replica of {label} is still loading, or waits for {needs}.")


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
