"""Joins the requests that wait for a core into batches. No request ever waits for company."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from serving.runtime.records import Record, raise_first_fault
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
    answer: asyncio.Future[None]

    @property
    def kind(self) -> tuple[Served, bool]:
        """Equal for jobs that may share a batch."""
        return self.model, self.records[0].state is None


class Batcher:
    """Runs a batch on each of `threads` threads. Use it from the event loop only."""

    def __init__(self, threads: int, on_batch: Callable[[str, int], None]) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="batch")
        self._threads, self._running = threads, 0
        self._waiting: list[_Job] = []
        self._on_batch = on_batch
        self._pace: dict[Served, float] = {}  # seconds a value

    async def run(self, model: Served, records: Sequence[Record], values: int) -> None:
        """Give a request's checked records their outputs, or raise RecordError."""
        loop = asyncio.get_running_loop()
        self._waiting.append(job := _Job(model, records, values, loop.create_future()))
        if self._running < self._threads:
            loop.call_soon(self._dispatch)  # after the other requests that arrived in this turn of the loop
        await job.answer
        raise_first_fault(records)

    def _dispatch(self) -> None:
        while self._waiting and self._running < self._threads:
            jobs = self._take()
            model, records = jobs[0].model, [record for job in jobs for record in job.records]
            is_long = jobs[0].values * self._pace.get(model, WIDE_SECONDS / TURN_VALUES) > WIDE_SECONDS
            alone = not self._running and not self._waiting and len(jobs) == 1 and is_long
            self._running += 1
            self._on_batch(model.name, len(records))
            run = partial(model.engine.run, records, "any" if alone else "caller", checked=True)
            call = asyncio.get_running_loop().run_in_executor(self._pool, run)
            call.add_done_callback(partial(self._deliver, jobs, time.perf_counter()))

    def _take(self) -> list[_Job]:
        """Remove the oldest job, and later ones of its kind up to this thread's share of the work."""
        oldest, *later = self._waiting
        share = sum(job.values for job in self._waiting) // (self._threads - self._running)
        room = min(share, TURN_VALUES) - oldest.values
        jobs, self._waiting = [oldest], []
        for job in later:
            if job.values <= room and job.kind == oldest.kind:
                jobs.append(job)
                room -= job.values
            else:
                self._waiting.append(job)
        return jobs

    def _deliver(self, jobs: Sequence[_Job], began: float, call: asyncio.Future[Sequence[Record]]) -> None:
        self._pace[jobs[0].model] = (time.perf_counter() - began) / max(1, sum(job.values for job in jobs))
        self._running -= 1
        self._dispatch()
        for job in jobs:
            if job.answer.cancelled():
                continue
            if error := call.exception():
                job.answer.set_exception(error)
            else:
                job.answer.set_result(None)
