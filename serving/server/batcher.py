"""Joins the requests that wait for a core into batches. No request ever waits for company."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from serving import batching
from serving.carry import Carry
from serving.engine import Outcome
from serving.records import Record, as_columns
from serving.server.served import Served

# On an idle server, a record of this many values is worth the threads of every core.
WIDE_VALUES = 2**17


@dataclass(eq=False)
class _Job:
    model: Served
    records: Sequence[Record]
    state: Carry | None
    answer: asyncio.Future[Outcome]


class Batcher:
    """Runs a batch on each of `threads` threads. Use it from the event loop only."""

    def __init__(self, threads: int, on_batch: Callable[[Served, int], None]) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="batch")
        self._threads, self._running = threads, 0
        self._waiting: list[_Job] = []
        self._on_batch = on_batch

    async def run(self, model: Served, records: Sequence[Record], state: Carry | None = None) -> Outcome:
        """Run a request's records, or a stream's one chunk from its state. Raise RecordError on a failure."""
        loop = asyncio.get_running_loop()
        self._waiting.append(job := _Job(model, records, state, loop.create_future()))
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
            narrow = bool(self._running or self._waiting) or model.sizes.total(records[0]) < WIDE_VALUES
            self._running += 1
            self._on_batch(model, len(records))
            columns = as_columns(model.signature.inputs, records)
            call = asyncio.get_running_loop().run_in_executor(
                self._pool, model.engine.run, columns, states, narrow
            )
            call.add_done_callback(partial(self._deliver, jobs))

    def _take(self) -> list[_Job]:
        """Remove the oldest job, with those that suit its batch. A request of several rows runs alone."""
        oldest = self._waiting[0]
        jobs = [oldest]
        if len(oldest.records) == 1:
            jobs += [
                job
                for job in self._waiting[1 : batching.MAX_ROWS]
                if job.model is oldest.model
                and len(job.records) == 1
                and bool(job.state) == bool(oldest.state)
            ]
        if len(jobs) > 1:
            signature = oldest.model.signature
            columns = as_columns(signature.inputs, [job.records[0] for job in jobs])
            batches = batching.plan(signature, columns, [job.state and job.state[0] for job in jobs])
            jobs = [jobs[index] for index in next(batch for batch in batches if 0 in batch)]
        taken = set(jobs)
        self._waiting = [job for job in self._waiting if job not in taken]
        return jobs

    def _deliver(self, jobs: Sequence[_Job], call: asyncio.Future[Outcome]) -> None:
        self._running -= 1
        self._dispatch()
        for index, job in enumerate(jobs):
            if job.answer.cancelled():
                continue
            if error := call.exception():
                job.answer.set_exception(error)
            else:
                job.answer.set_result(call.result() if len(jobs) == 1 else call.result().of(index))
