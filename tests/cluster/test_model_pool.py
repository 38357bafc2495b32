"""The model pool's scheduling, on workers that hold no model."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from farm.cluster import model_pool
from farm.cluster.model_pool import TASKS_AT_ONCE, Hold, ModelPool
from farm.cluster.worker_protocol import ReplicaSpec, WorkerDiedError
from farm.errors import FarmError
from farm.pipeline.resources import Placement, Resources

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def ticks(count=1):
    for _ in range(count):
        await asyncio.sleep(0)


async def with_timeout(work):
    async with asyncio.timeout(20):
        return await work


def model(name, backend="transformers"):
    """`a+1` is an adapter over the weights `a`."""
    weights = name if backend == "vllm" else name.partition("+")[0]
    return SimpleNamespace(label=name, key=name, load_key=weights, dtype="tf32", backend=backend)


class FakeWorker:
    def __init__(self, cluster, resources):
        self.cluster, self.resources, self.number = cluster, resources, len(cluster.workers)
        self.weights = self.model = None
        self.is_placed = self.is_dead = self.is_stopped = self.wants_cpus = False
        self.under_way = 0
        cluster.workers.append(self)

    def check(self):
        assert not self.is_stopped
        if self.is_dead:
            raise WorkerDiedError("killed")

    async def ready(self):
        while not self.is_placed:
            await ticks()
            self.is_placed = self.cluster.in_use + self.resources.gpus <= self.cluster.gpus
        self.is_dead |= self.number in self.cluster.dead_on_start
        self.check()

    async def open(self, spec):
        assert not self.under_way
        is_new = self.weights != spec.model.load_key
        await ticks(self.cluster.load_ticks * is_new)
        self.check()
        if self.cluster.cannot_load(self, spec.model):
            raise FarmError("The download failed.")
        self.weights, self.model = spec.model.load_key, spec.model.label
        self.cluster.loads[self.weights] += is_new
        return int(is_new), "a GPU."

    @asynccontextmanager
    async def computing(self, _spec):
        self.wants_cpus = True
        try:
            while self.number in self.cluster.starved_of_cpus:
                await ticks()
            yield
        finally:
            self.wants_cpus = False

    def stop(self):
        assert not self.is_stopped
        self.is_stopped = True


class Cluster:
    def __init__(self, gpus):
        self.gpus, self.load_ticks = gpus, 10
        self.workers, self.lines, self.done, self.loads = [], [], [], Counter()
        self.dead_on_start, self.starved_of_cpus, self.cannot_load = (), (), lambda *_: False
        self.before_task = self.before_write = lambda *_: None
        self.pool = ModelPool(lambda resources: FakeWorker(self, resources), self.lines.append)

    @property
    def alive(self):
        return [w for w in self.workers if not w.is_stopped and not w.is_dead]

    @property
    def in_use(self):
        return sum(worker.resources.gpus for worker in self.alive if worker.is_placed)

    def placement(self, gpus=1, most=None):
        return Placement(Resources(gpus, 0), 0, 0, max(1, self.gpus // gpus), most)

    async def run(self, name, count, *, role="Extractor", backend="transformers", **where):
        async def write(worker, number):
            await ticks(6)
            self.before_write(worker, number)
            worker.check()
            worker.under_way -= 1
            self.done.append((name, role, number, worker.number))

        def task(number):
            async def launch(worker):
                assert worker.model == name
                worker.under_way += 1
                self.before_task(worker, number)
                await ticks(4)
                worker.check()
                return partial(write, worker, number)

            return launch

        spec = ReplicaSpec(role, None, model(name, backend), None, self.placement(**where))
        await self.pool.run(spec, map(task, range(count)))

    async def fit(self, name, count):
        async def task(worker):
            await ticks(4)
            self.done.append((name, "Fitter", 0, worker.number))

        spec = ReplicaSpec("Fitter", None, model(name), None, self.placement(), needs_weights=False)
        await self.pool.run(spec, [task] * count)

    def hold(self, name, **where):
        hold = Hold(self.pool)
        hold.keep(model(name), self.placement(**where))
        return hold

    def finished(self):
        return sorted(entry[:3] for entry in self.done)


async def test_extraction_edits_and_adapters_share_one_load():
    cluster = Cluster(gpus=1)
    await with_timeout(asyncio.gather(*(cluster.run(name, 5) for name in ("a", "a+1", "a+2"))))
    await with_timeout(cluster.run("a", 5, role="Intervener"))
    assert (cluster.loads, cluster.pool.loads, len(cluster.done)) == ({"a": 1}, 1, 20)
    assert cluster.lines[-1] == "Intervener: a takes over a loaded replica on a GPU."
    assert len(cluster.alive) == 1


async def test_fits_load_no_weights_and_evict_none():
    cluster = Cluster(gpus=1)
    await with_timeout(cluster.fit("a", 3))
    cluster.hold("b")
    await with_timeout(cluster.run("b", 2))
    await with_timeout(asyncio.gather(cluster.fit("a", 3), cluster.run("b", 2)))
    assert (cluster.loads, len(cluster.done)) == ({"b": 1}, 10)
    assert {worker for *_, worker in cluster.done} == {0}


async def test_fits_use_every_gpu_but_none_that_vllm_has_filled():
    cluster = Cluster(gpus=3)
    await with_timeout(cluster.run("a", 1, backend="vllm"))
    cluster.pool.held[Hold(cluster.pool)] = "a", Resources(1, 0)
    await with_timeout(cluster.fit("b", 60))
    assert {worker for _, role, _, worker in cluster.done if role == "Fitter"} == {1, 2}


async def test_idle_replicas_share_the_edits():
    cluster = Cluster(gpus=4)
    for role in ("Extractor", "Intervener"):
        await with_timeout(cluster.run("a", 60, role=role))
    shares = Counter(worker for _, role, _, worker in cluster.done if role == "Intervener")
    assert (len(shares), cluster.loads) == (4, {"a": 4})
    assert max(shares.values()) - min(shares.values()) <= TASKS_AT_ONCE


@pytest.mark.parametrize(("count", "most", "loads"), [(1, None, 1), (60, 2, 2)])
async def test_no_more_replicas_load_than_are_allowed_or_of_use(count, most, loads):
    cluster = Cluster(gpus=4)
    await with_timeout(cluster.run("a", count, most=most))
    assert cluster.pool.loads == len(cluster.workers) == loads


async def test_held_weights_stay_until_released_and_then_make_room_in_the_same_process():
    cluster = Cluster(gpus=1)
    hold = cluster.hold("a")
    await with_timeout(cluster.run("a", 3))
    other = asyncio.create_task(cluster.run("b", 3))
    await ticks(200)
    await with_timeout(cluster.run("a", 3, role="Intervener"))
    assert cluster.loads == {"a": 1}
    hold.release()
    await with_timeout(other)
    assert cluster.loads == {"a": 1, "b": 1}
    assert {worker for *_, worker in cluster.done} == {0}


async def test_a_hold_keeps_one_replica_only():
    cluster = Cluster(gpus=3)
    cluster.hold("a")
    await with_timeout(cluster.run("a", 30))
    await with_timeout(cluster.run("b", 30))
    assert sorted(worker.weights for worker in cluster.alive) == ["a", "b", "b"]


@pytest.mark.parametrize("other", [{"gpus": 2}, {"backend": "vllm"}], ids=str)
async def test_workers_that_cannot_be_reused_are_stopped_to_make_room(other):
    cluster = Cluster(gpus=2)
    await with_timeout(cluster.run("a", 20))
    await with_timeout(cluster.run("b", 20, **other))
    await with_timeout(cluster.run("a", 20))
    users = [{worker for name, *_, worker in cluster.done if name == label} for label in "ab"]
    assert len(cluster.done) == 60
    assert users[0].isdisjoint(users[1])


async def test_workers_stop_once_no_job_can_need_them():
    cluster = Cluster(gpus=2)
    hold, cluster.pool.expects_more = cluster.hold("a"), False
    await with_timeout(cluster.run("a", 20))
    assert cluster.in_use == 2
    hold.release()
    assert cluster.alive == []


async def test_idle_workers_go_back_but_for_a_models_last(monkeypatch):
    monkeypatch.setattr(model_pool, "IDLE_SECONDS", 0.05)
    cluster = Cluster(gpus=4)
    await with_timeout(cluster.run("a", 40, most=3))
    cluster.pool.start_early(Resources(1, 0))
    await asyncio.sleep(0.3)
    assert (len(cluster.workers), [worker.weights for worker in cluster.alive]) == (4, ["a"])


async def test_a_worker_stops_waiting_for_cpus_once_others_have_done_the_work():
    cluster = Cluster(gpus=2)
    cluster.starved_of_cpus = [1]
    await with_timeout(cluster.run("a", 20))
    await ticks(2)
    assert [worker.wants_cpus for worker in cluster.alive] == [False, False]
    cluster.starved_of_cpus = [0]
    await with_timeout(cluster.run("a", 20, role="Intervener"))
    assert cluster.loads == {"a": 2}


async def test_the_pool_shows_demand_and_takes_gpus_that_join():
    cluster = Cluster(gpus=1)
    running = asyncio.create_task(cluster.run("a", 400))
    await ticks(50)
    assert [worker.is_placed for worker in cluster.alive] == [True, False]
    cluster.gpus = 4
    await with_timeout(running)
    assert cluster.loads == {"a": 4}
    assert [worker.is_placed for worker in cluster.alive] == [True] * 4


@pytest.mark.parametrize("moment", ["before_task", "before_write"])
async def test_the_tasks_of_a_dead_worker_run_again_and_each_ends_once(moment):
    cluster, fatal = Cluster(gpus=2), {5, 15, 25, 35}

    def kill(worker, number):
        if number in fatal:
            fatal.remove(number)
            worker.is_dead = True

    setattr(cluster, moment, kill)
    await with_timeout(cluster.run("a", 40))
    assert not fatal
    assert cluster.finished() == [("a", "Extractor", n) for n in range(40)]


async def test_a_task_that_kills_every_worker_fails_its_request():
    cluster = Cluster(gpus=1)
    cluster.before_task = lambda worker, _: setattr(worker, "is_dead", True)
    with pytest.raises(FarmError, match=r"for a died 3 times in a row \(killed\)"):
        await with_timeout(cluster.run("a", 5))
    # One that starts before the last death is noticed counts with it.
    assert 3 <= cluster.loads["a"] <= 6


async def test_workers_that_never_come_up_fail_their_request():
    cluster = Cluster(gpus=1)
    cluster.dead_on_start = range(100)
    with pytest.raises(FarmError, match="died 3 times in a row"):
        await with_timeout(cluster.run("a", 5))


@pytest.mark.parametrize("is_busy", [True, False])
async def test_a_lost_node_of_many_replicas_is_one_death(is_busy):
    cluster = Cluster(gpus=8)
    running = asyncio.create_task(cluster.run("a", 400))
    await (ticks(40) if is_busy else with_timeout(running))
    assert cluster.in_use == 8
    for worker in cluster.alive:
        worker.is_dead = worker.is_placed
    await with_timeout(asyncio.gather(running, cluster.run("a+1", 1)))
    assert len(set(cluster.finished())) == len(cluster.done) == 401


@pytest.mark.parametrize("bad", [0, 1])
async def test_a_replica_that_cannot_load_where_others_can_is_left_out(bad):
    cluster = Cluster(gpus=2)
    cluster.cannot_load = lambda worker, _: worker.number != 1 - bad
    await with_timeout(cluster.run("a", 40))
    assert len(cluster.done) == 40
    assert cluster.lines.count("One replica is left out: The download failed.") == 1


async def test_a_model_that_loads_nowhere_fails_alone():
    cluster = Cluster(gpus=3)
    cluster.cannot_load = lambda _, model: model.label == "a"
    with pytest.raises(FarmError, match="The download failed"):
        await with_timeout(cluster.run("a", 40))
    await with_timeout(cluster.run("b", 4))
    assert not [line for line in cluster.lines if "left out" in line]


async def test_a_failed_or_cancelled_request_leaves_no_worker_at_work():
    cluster = Cluster(gpus=2)
    cluster.before_write = lambda _, number: 1 / (number - 9)
    with pytest.raises(ZeroDivisionError):
        await with_timeout(cluster.run("a", 40))
    assert not any(worker.under_way for worker in cluster.alive)
    cluster = Cluster(gpus=2)
    running = asyncio.create_task(cluster.run("a", 80))
    await ticks(40)
    running.cancel()
    await ticks(5)
    assert any(worker.under_way for worker in cluster.workers)
    assert not any(worker.under_way for worker in cluster.alive)


@pytest.mark.parametrize("seed", range(150))
async def test_random_jobs_with_deaths_never_deadlock(seed):
    """Each job holds its weights across its waits for probes, as the pipeline's do."""
    generator = random.Random(seed)
    cluster, expected = Cluster(gpus=generator.randint(1, 4)), []
    cluster.load_ticks, kills = generator.randint(0, 30), [None] * generator.randint(0, 2)

    def perhaps_kill(*_):
        if kills and generator.random() < 0.05:
            kills.pop()
            generator.choice([w for w in cluster.workers if w.is_placed]).is_dead = True

    async def job(number):
        where = {"gpus": generator.randint(1, min(2, cluster.gpus))}
        where["most"] = generator.choice([None, 1, 2])
        backend, hold = generator.choice(["transformers"] * 3 + ["vllm"]), Hold(cluster.pool)
        for step in range(generator.randint(1, 4)):
            name, count = generator.choice(["a", "a+1", "b", "c"]), generator.randint(0, 12)
            role = f"{number}.{step}"
            hold.keep(model(name, backend), cluster.placement(**where))
            await ticks(generator.randint(0, 20))
            expected.extend((name, role, n) for n in range(count))
            await cluster.run(name, count, role=role, backend=backend, **where)
            await ticks(generator.randint(0, 50))
        hold.release()

    cluster.before_task = cluster.before_write = perhaps_kill
    cluster.pool.expects_more = generator.random() < 0.5
    await with_timeout(asyncio.gather(*map(job, range(generator.randint(1, 6)))))
    assert cluster.finished() == sorted(expected)
    cluster.pool.close()
    assert all(worker.is_stopped for worker in cluster.workers)
