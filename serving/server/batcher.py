"""Joins the requests that wait for a core into batches. No request ever waits for company."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from serving.carry import Carry
from serving.engine import Outcome
from serving.records import Record, as_columns
from serving.server.served import Served

# The values that a thread takes on in one turn, so that a small request never waits long for a large one.
TURN_VALUES = 2**18
# On an idle server, a turn gets every core if it would take longer than this at its model's last pace.
WIDE_SECONDS = 1e-3


@dataclass(eq=False)
class _Job:
    model: Served
    records: Sequence[Record]
    values: int
    state: Carry | None
    answer: asyncio.Future[Outcome]


class Batcher:
    """Runs a batch on each of `threads` threads. Use it from the event loop only."""

    def __init__(self, threads: int, on_batch: Callable[[str, int], None]) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="batch")
        self._threads, self._running = threads, 0
        self._waiting: list[_Job] = []
        self._on_batch = on_batch
        self._pace: dict[Served, float] = {}  # seconds a value

    async def run(
        self, model: Served, records: Sequence[Record], values: int, state: Carry | None = None
    ) -> Outcome:
        """Run a request's records, or a stream's one chunk from its state. Raise RecordError on a failure."""
        loop = asyncio.get_running_loop()
        self._waiting.append(job := _Job(model, records, values, state, loop.create_future()))
        if self._running < self._threads:
            loop.call_soon(self._dispatch)  # after the other requests that arrived in this turn of the loop
        outcome = await job.answer
        outcome.raise_first_failure()
        return outcome

    def _dispatch(self) -> None:
        while self._waiting and self._running < self._threads:
            jobs = self._take()
            model, records = jobs[0].model, [record for job in jobs for record in job.records]
            states = [job.state for job in jobs if job.state] or None
            is_long = jobs[0].values * self._pace.get(model, WIDE_SECONDS / TURN_VALUES) > WIDE_SECONDS
            alone = not self._running and not self._waiting and len(jobs) == 1 and is_long
            self._running += 1
            self._on_batch(model.name, len(records))
            columns = as_columns(model.signature.inputs, records)
            call = asyncio.get_running_loop().run_in_executor(
                self._pool, model.engine.run, columns, states, "any" if alone else "caller"
            )
            call.add_done_callback(partial(self._deliver, jobs, time.perf_counter()))

    def _take(self) -> list[_Job]:
        """Remove the oldest job, and later ones of its kind up to this thread's share of the work."""
        oldest, *later = self._waiting
        share = sum(job.values for job in self._waiting) // (self._threads - self._running)
        room = min(share, TURN_VALUES) - oldest.values
        jobs, self._waiting = [oldest], []
        for job in later:
            if job.values <= room and job.model is oldest.model and bool(job.state) == bool(oldest.state):
                jobs.append(job)
                room -= job.values
            else:
                self._waiting.append(job)
        return jobs

    def _deliver(self, jobs: Sequence[_Job], began: float, call: asyncio.Future[Outcome]) -> None:
        self._pace[jobs[0].model] = (time.perf_counter() - began) / max(1, sum(job.values for job in jobs))
        self._running -= 1
        self._dispatch()
        stop = 0
        for job in jobs:
            start, stop = stop, stop + len(job.records)
            if job.answer.cancelled():
                continue
            if error := call.exception():
                job.answer.set_exception(error)
            else:
                job.answer.set_result(call.result().part(start, stop))
