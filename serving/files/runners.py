"""Where shards are computed: in this process, or on the workers of a Dask cluster."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import replace
from dataclasses import dataclass
from typing import Any

from serving.errors import ServingError
from serving.runtime.engine import Engine
from serving.runtime.model import Model
from serving.runtime.records import Record
from serving.runtime.tasks import Task

CONNECT_SECONDS, WORKER_SECONDS = 10, 120

_worker_engines: dict[str, Engine] = {}


@dataclass(frozen=True)
class Runner:
    """`start` begins some records and returns a function that waits until each has outputs or a fault.

    `depth` is how many shards to keep begun.
    """

    start: Callable[[Sequence[Record]], Callable[[], object]]
    depth: Callable[[], int]


@contextmanager
def local(engine: Engine, task: Task) -> Iterator[Runner]:
    """Compute in the background, while the caller reads the next shard and writes the last."""
    pool = ThreadPoolExecutor(1)
    try:
        yield Runner(lambda records: pool.submit(task.run, engine, records, "one a batch").result, lambda: 2)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def cluster(model: Model, task: Task, address: str) -> Iterator[Runner]:
    """Compute on a cluster. The model and the shards travel with the tasks, so workers need no files."""
    try:
        import distributed
    except ImportError:
        raise ServingError("--scheduler needs Dask. Install the `cluster` extra.") from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ServingError(
            f"Cannot reach a Dask scheduler at {address} ({error}). Check the address."
        ) from error

    work = (model.path, model.fingerprint, model.options, task)

    def start(records: Sequence[Record]) -> Callable[[], None]:
        # As an argument of its task, a shard rests on the scheduler and outlives any worker.
        copies = _Whole([Record(r.arrays, position=r.position, tokens=r.tokens) for r in records])
        future = client.submit(_compute, _Whole(work), content, copies, pure=False)

        def wait() -> None:
            for record, done in zip(records, future.result().value, strict=True):
                record.outputs, record.fault = done.outputs, done.fault

        return wait

    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            client.wait_for_workers(1, WORKER_SECONDS)
            content = client.submit(bytes, model.content, pure=False)
            yield Runner(start, lambda: 2 * sum(client.nthreads().values()) + 1)
        except (distributed.KilledWorker, distributed.CancelledError, TimeoutError, ImportError) as error:
            raise ServingError(
                f"The cluster failed ({type(error).__name__}: {error}). Check that it has workers, with this "
                "package installed, and run the same command to resume."
            ) from error


@dataclass
class _Whole:
    """Keeps Dask from searching a shard's thousands of arrays for other tasks."""

    value: Any


def _compute(work: _Whole, content: bytes, shard: _Whole) -> _Whole:
    """Run a shard on one thread of a worker, which keeps the latest model loaded."""
    path, fingerprint, options, task = work.value
    if (engine := _worker_engines.get(key := f"{fingerprint} {options}")) is None:
        _worker_engines.clear()
        engine = _worker_engines[key] = Engine(Model(path, 1, options, content))
    task.run(engine, done := [replace(record) for record in shard.value])
    for record in done:
        record.arrays, record.state = (), None
    return _Whole(done)
