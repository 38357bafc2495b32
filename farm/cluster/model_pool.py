"""Shares workers among all requests that run a model, and loads weights as seldom as it can.

A worker serves one request at a time, and keeps its weights until another model needs its place.
A job's `Hold` keeps one replica for that job's later rounds.

Nothing can deadlock. A busy worker waits only for probe tasks that are already running. A job that
holds weights either runs on their worker, or waits for probe tasks, which wait for no idle one.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic

from farm.cluster.worker_protocol import (
    AnyWorker,
    NodeLeftOutError,
    Remainder,
    ReplicaSpec,
    Task,
    WorkerDiedError,
)
from farm.errors import FarmError, first_error, first_line
from farm.models.model import Model
from farm.pipeline.resources import Placement, Resources

ATTEMPTS = 3
REMINDER_SECONDS = 120
# After this a worker that is not a model's last goes back, for other sweeps and the autoscaler.
IDLE_SECONDS = 120
# One task runs, the next is ready to, and a third is being sent and laid out.
TASKS_AT_ONCE = 3


Weights = tuple[str, Resources]
"""A model's load key, and the resources that it is loaded on."""


@dataclass(eq=False)
class _Request(Generic[AnyWorker]):
    spec: ReplicaSpec
    waiting: deque[Task[AnyWorker]]
    unfinished: int
    done: asyncio.Future[None]
    deaths: int = 0
    """Deaths in a row. Workers that die together, as on a lost node, count once."""
    load_failures: list[str] = field(default_factory=list)
    """Why some replicas did not load."""
    failures_reported: int = 0
    """How many of those reasons the user has seen."""

    @property
    def resources(self) -> Resources:
        return self.spec.placement.resources

    def can_run_on(self, slot: "_Slot[AnyWorker]") -> bool:
        """Tells whether a worker could take its tasks with no load."""
        if self.spec.needs_weights:
            return slot.weights == (self.spec.model.load_key, self.resources)
        # vLLM takes all of a GPU's memory.
        return slot.resources == self.resources and not (
            slot.model and slot.model.backend == "vllm"
        )

    def count_death(self, before: int, error: WorkerDiedError) -> None:
        self.deaths = 1 if error.after_progress else max(self.deaths, before + 1)
        if self.deaths >= ATTEMPTS:
            died = f"A worker for {self.spec.model.label} died {ATTEMPTS} times in a row"
            kept = "a new run keeps finished shards and a fine-tune's last save"
            self.fail(FarmError(f"{died} ({first_line(error)}). Check its memory; {kept}."))

    def fail(self, error: BaseException) -> None:
        if not self.done.done():
            self.done.set_exception(error)


@dataclass(eq=False)
class _Slot(Generic[AnyWorker]):
    worker: AnyWorker
    resources: Resources
    model: Model | None = None
    """The model whose weights it has, or is loading."""
    is_ready: bool = False
    is_open: bool = False
    """Whether it has loaded the model of its request."""
    is_computing: bool = False
    request: _Request[AnyWorker] | None = None
    idle_since: float = 0
    running: asyncio.Task[None] | None = None

    @property
    def weights(self) -> Weights | None:
        return (self.model.load_key, self.resources) if self.model else None

    @property
    def is_idle(self) -> bool:
        return self.is_ready and not self.request


class Hold:
    """Keeps one replica of some weights from being evicted, once there is one."""

    def __init__(self, pool: "ModelPool[Any]") -> None:
        self._pool = pool

    def keep(self, model: Model, placement: Placement) -> None:
        """Holds these weights, and lets go of any others, whose resources these might need."""
        self._pool.held[self] = model.load_key, placement.resources
        self._pool.schedule()

    def release(self) -> None:
        self._pool.held.pop(self, None)
        self._pool.schedule()

    def __bool__(self) -> bool:
        return self in self._pool.held


class ModelPool(Generic[AnyWorker]):
    """Assigns workers to requests. Call its methods only on the event loop's thread."""

    def __init__(self, start: Callable[[Resources], AnyWorker], say: Callable[[str], None]) -> None:
        self.loads = 0
        """How many times whole weights were loaded."""
        self.held: dict[Hold, Weights] = {}
        self.expects_more = True
        """Whether a job is yet to start. If none is, workers that nobody holds are stopped."""
        self._start, self._say = start, say
        self._slots: list[_Slot[AnyWorker]] = []
        self._requests: list[_Request[AnyWorker]] = []

    def start_early(self, resources: Resources, model: Model | None = None) -> AnyWorker:
        """Starts a worker that no request has asked for. The caller has it load any `model`."""
        empty = (s for s in self._slots if model and s.resources == resources and not s.model)
        slot = next(empty, None) or self._add_slot(resources)
        slot.model = model
        return slot.worker

    async def run(self, spec: ReplicaSpec, tasks: Iterable[Task[AnyWorker]]) -> None:
        """Runs each task once, or again if its worker dies."""
        if not (waiting := deque(tasks)):
            return
        loop = asyncio.get_running_loop()
        request = _Request(spec, waiting, len(waiting), loop.create_future())
        self._requests.append(request)
        reminder = loop.call_later(REMINDER_SECONDS, self._report_waiting, request)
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
                    self._set_idle(slot)
            # An autoscaler would go on adding nodes for these.
            for resources in {slot.resources for slot in self._slots}:
                for slot in self._starting(resources)[self._wanted_with(resources) :]:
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
                if slot.is_idle and request.can_run_on(slot) and self._backlog(request):
                    self._assign(slot, request)
        while self._load_on_a_spare():
            pass
        wanted = {r.resources: r for r in self._requests if self._wanted(r)}
        for slot in list(self._slots):
            is_in_the_way = any(bool(other.gpus) == bool(slot.resources.gpus) for other in wanted)
            if self._is_spare(slot) and (is_in_the_way or self._is_unneeded(slot)):
                self._stop(slot)
        for resources, request in wanted.items():
            # Twice what there is, so that nodes that join are taken and an autoscaler sees demand.
            ready = sum(slot.is_ready and slot.resources == resources for slot in self._slots)
            most = max(request.spec.placement.replicas - ready, ready, 1)
            starting = len(self._starting(resources))
            for _ in range(min(most, self._wanted_with(resources)) - starting):
                self._add_slot(resources)

    def _load_on_a_spare(self) -> bool:
        """Gives a spare worker, an empty one if any, to the request with the fewest replicas."""
        spares = sorted(filter(self._is_spare, self._slots), key=lambda slot: bool(slot.model))
        for request in sorted(self._requests, key=lambda r: len(self._able(r))):
            model = request.spec.model
            for slot in spares if self._wanted(request) else ():
                # vLLM does not give all of its memory back.
                is_reusable = not slot.model or "vllm" not in (slot.model.backend, model.backend)
                if slot.resources == request.resources and is_reusable:
                    self._assign(slot, request)
                    return True
        return False

    def _backlog(self, request: _Request[AnyWorker]) -> int:
        """Counts a request's tasks that no worker is about to take."""
        loading = sum(not slot.is_open for slot in self._serving(request))
        return 0 if request.done.done() else max(0, len(request.waiting) - loading)

    def _wanted(self, request: _Request[AnyWorker]) -> int:
        """Returns how many more replicas a request could use."""
        replicas, backlog, spec = len(self._able(request)), self._backlog(request), request.spec
        # No node is added for work that takes seconds.
        most = spec.placement.most_replicas if spec.needs_weights else spec.placement.replicas or 1
        most = 1 if request.load_failures else most
        return backlog if most is None else max(0, min(backlog, most - replicas))

    def _wanted_with(self, resources: Resources) -> int:
        return sum(self._wanted(r) for r in self._requests if r.resources == resources)

    def _is_spare(self, slot: _Slot[AnyWorker]) -> bool:
        others = (other for other in self._replicas_of(slot.weights) if other is not slot)
        is_held = slot.weights in self.held.values()
        return slot.is_idle and (not is_held or any(other.is_open for other in others))

    def _is_unneeded(self, slot: _Slot[AnyWorker]) -> bool:
        held = {resources for _, resources in self.held.values()}
        is_extra = not slot.model or len(self._replicas_of(slot.weights)) > 1
        is_stale = time.monotonic() - slot.idle_since >= IDLE_SECONDS
        return (is_extra and is_stale) or (not self.expects_more and slot.resources not in held)

    def _replicas_of(self, weights: Weights | None) -> list[_Slot[AnyWorker]]:
        return [slot for slot in self._slots if slot.is_ready and slot.weights == weights]

    def _able(self, request: _Request[AnyWorker]) -> list[_Slot[AnyWorker]]:
        return [slot for slot in self._slots if slot.is_ready and request.can_run_on(slot)]

    def _serving(self, request: _Request[AnyWorker]) -> list[_Slot[AnyWorker]]:
        return [slot for slot in self._slots if slot.request is request]

    def _starting(self, resources: Resources) -> list[_Slot[AnyWorker]]:
        return [slot for slot in self._slots if not slot.is_ready and slot.resources == resources]

    def _add_slot(self, resources: Resources) -> _Slot[AnyWorker]:
        slot = _Slot(self._start(resources), resources)
        self._slots.append(slot)
        slot.running = asyncio.create_task(self._start_worker(slot))
        return slot

    def _assign(self, slot: _Slot[AnyWorker], request: _Request[AnyWorker]) -> None:
        slot.request, slot.is_open = request, not request.spec.needs_weights
        slot.model = request.spec.model if request.spec.needs_weights else slot.model
        slot.running = asyncio.create_task(self._serve(slot, request))

    def _set_idle(self, slot: _Slot[AnyWorker]) -> None:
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

    async def _start_worker(self, slot: _Slot[AnyWorker]) -> None:
        # A worker takes tasks only once it is up, so one that cannot be placed holds nothing back.
        before = {request: request.deaths for request in self._requests}
        try:
            await slot.worker.ready()
            slot.is_ready = True
            self._set_idle(slot)
        except NodeLeftOutError:
            self._stop(slot)
        except Exception as error:
            self._stop(slot)
            for request in (r for r in before if r.resources == slot.resources):
                if not isinstance(error, WorkerDiedError):
                    request.fail(error)
                elif self._able(request):
                    request.load_failures.append(first_line(error))
                else:
                    request.count_death(before[request], error)
        self.schedule()

    async def _serve(self, slot: _Slot[AnyWorker], request: _Request[AnyWorker]) -> None:
        unfinished, deaths, taken = request.unfinished, request.deaths, list[Task[AnyWorker]]()
        was_alive = False
        try:
            await slot.worker.ready()
            was_alive = True
            if (slot.is_open or await self._open(slot, request)) and request.waiting:
                async with slot.worker.computing(request.spec):
                    slot.is_computing = True
                    await self._run_tasks(slot, request, taken)
            self._set_idle(slot)
        except Exception as raised:
            self._stop(slot)
            request.waiting.extendleft(reversed(taken))
            error = first_error(raised)
            if not isinstance(error, WorkerDiedError):
                request.fail(error)
            elif was_alive:
                request.count_death(deaths if request.unfinished == unfinished else 0, error)
        if not request.unfinished and not request.done.done():
            request.done.set_result(None)
        self.schedule()

    async def _open(self, slot: _Slot[AnyWorker], request: _Request[AnyWorker]) -> bool:
        """Tells whether it loaded. One that cannot where others may, as offline, is left out."""
        spec = request.spec
        try:
            loads, device = await slot.worker.open(spec)
        except FarmError as error:
            if self._replicas_of(slot.weights) == [slot]:
                raise
            self._stop(slot)
            request.load_failures.append(first_line(error))
            return False
        self.loads += loads
        slot.is_open = True
        how = f"is loaded in {spec.model.dtype}" if loads else "takes over a loaded replica"
        self._say(f"{spec.role}: {spec.model.label} {how} on {device}")
        return True

    async def _run_tasks(
        self, slot: _Slot[AnyWorker], request: _Request[AnyWorker], taken: list[Task[AnyWorker]]
    ) -> None:
        async def finish(task: Task[AnyWorker], remainder: Remainder | None) -> None:
            if remainder:
                await remainder()
            taken.remove(task)
            request.unfinished, request.deaths = request.unfinished - 1, 0
            for reason in request.load_failures[request.failures_reported :]:
                self._say(f"One replica is left out: {reason}.")
            request.failures_reported = len(request.load_failures)

        async def lane(is_ahead: bool) -> None:
            # A worker's later tasks are never ones that another could start sooner.
            while len(request.waiting) >= (len(self._serving(request)) if is_ahead else 1):
                taken.append(task := request.waiting.popleft())
                group.create_task(finish(task, await task(slot.worker)))

        async with asyncio.TaskGroup() as group:
            for number in range(TASKS_AT_ONCE):
                group.create_task(lane(is_ahead=number > 0))

    def _report_waiting(self, request: _Request[AnyWorker]) -> None:
        if not any(slot.is_open for slot in self._slots if slot.request):
            label, resources = request.spec.model.label, request.resources
            needs = f"{resources.gpus} GPU(s)" if resources.gpus else f"{resources.cpus} CPU(s)"
            self._say(f"A replica of {label} is still loading, or waits for {needs}.")
