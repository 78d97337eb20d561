"""Where shards are computed: in this process, or on the workers of a Dask cluster."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from serving.engine import Engine
from serving.errors import ServingError
from serving.files import shards
from serving.model import Model
from serving.records import Record

CONNECT_SECONDS, WORKER_SECONDS = 10, 120

_worker_engines: dict[str, Engine] = {}


@dataclass(frozen=True)
class Runner:
    """`start` begins a shard and returns a function that waits for it. `depth` is how many to keep begun."""

    start: Callable[[Sequence[Record]], Callable[[], pa.Table]]
    depth: Callable[[], int]


@contextmanager
def local(engine: Engine) -> Iterator[Runner]:
    """Compute in the background, while the caller reads the next shard and writes the last."""
    pool = ThreadPoolExecutor(1)
    try:
        yield Runner(lambda records: pool.submit(shards.compute, engine, records).result, lambda: 2)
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

    def start(records: Sequence[Record]) -> Callable[[], pa.Table]:
        # As an argument of its task, a shard rests on the scheduler and outlives any worker.
        return client.submit(
            _compute, model.path, model.fingerprint, content, _Whole(records), pure=False
        ).result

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


def _compute(path: Path, fingerprint: str, content: bytes, shard: _Whole) -> pa.Table:
    """Run a shard on one thread of a worker, which keeps the latest model loaded."""
    if (engine := _worker_engines.get(fingerprint)) is None:
        _worker_engines.clear()
        engine = _worker_engines[fingerprint] = Engine(Model(path, threads=1, content=content))
    return shards.compute(engine, shard.records)
