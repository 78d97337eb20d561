"""Where shards are computed: in this process, or on the workers of a Dask cluster."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from serving.engine import Engine
from serving.errors import ServingError
from serving.model import Model
from serving.records import Record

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
def local(engine: Engine) -> Iterator[Runner]:
    """Compute in the background, while the caller reads the next shard and writes the last."""
    pool = ThreadPoolExecutor(1)
    try:
        yield Runner(lambda records: pool.submit(engine.run, records, "one a batch").result, lambda: 2)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def cluster(model: Model, address: str) -> Iterator[Runner]:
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

    def start(records: Sequence[Record]) -> Callable[[], None]:
        # As an argument of its task, a shard rests on the scheduler and outlives any worker.
        mine = dict(enumerate(records))
        copies = _Whole([Record(record.arrays, key) for key, record in mine.items()])
        task = client.submit(_compute, model.path, model.fingerprint, content, copies, pure=False)

        def wait() -> None:
            for copy in task.result().records:
                mine[copy.id].outputs, mine[copy.id].fault = copy.outputs, copy.fault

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

    records: Sequence[Record]


def _compute(path: Path, fingerprint: str, content: bytes, shard: _Whole) -> _Whole:
    """Run a shard on one thread of a worker, which keeps the latest model loaded."""
    if (engine := _worker_engines.get(fingerprint)) is None:
        _worker_engines.clear()
        engine = _worker_engines[fingerprint] = Engine(Model(path, threads=1, content=content))
    done = engine.run([Record(record.arrays, record.id) for record in shard.records], "one a batch")
    for record in done:
        record.arrays = ()
    return _Whole(done)
