"""A replica in this process, fed as the model pool feeds one."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from farm.cluster.model_pool import TASKS_AT_ONCE
from farm.pipeline.extraction import ShardReceipt, ShardTask
from farm.pipeline.replica import Replica

CORES = len(psutil.Process().cpu_affinity() or ())


def extract_all(replica: Replica, tasks: Sequence[ShardTask]) -> list[ShardReceipt]:
    with ThreadPoolExecutor(TASKS_AT_ONCE) as lanes:
        return [written.result() for written in list(lanes.map(replica.extract, tasks))]
