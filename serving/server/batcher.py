"""Gives work to threads, in batches of what is waiting. That is dynamic batching with no queue delay.

Work waits in one of several lanes by the time that it should take, and each lane has its own threads. So a
request waits only for others of about its size, and the operating system shares the cores among the lanes.
"""

import asyncio
from bisect import bisect
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

# The seconds of work at which each further lane starts. A batch holds no more than its lane's bound.
LANES = (0.01, 0.08, 0.64)
# Work that is quicker than this stays on the event loop, as handing it over would take longer.
INLINE_SECONDS = 1e-3
# On an idle server, a job that takes longer than this gets every core.
WIDE_SECONDS = 2e-3

Work = Callable[[list[Any], bool], Any]
"""Does some jobs' items together, and is told whether it may use every core.

If it raises, it is tried again on each item alone, so that one request's failure is never another's.
"""


@dataclass(eq=False, slots=True)
class _Job:
    work: Work
    kind: Hashable
    item: Any
    seconds: float
    answer: asyncio.Future[Any]


@dataclass(eq=False)
class _Lane:
    bound: float
    waiting: list[_Job] = field(default_factory=list)
    running: int = 0
    is_due: bool = False


class Batcher:
    """Runs up to `threads` batches at once in each lane. Use it from the event loop only."""

    def __init__(self, threads: int) -> None:
        self._threads, self._lanes = threads, [_Lane(bound) for bound in (*LANES, 0)]
        self._pool = ThreadPoolExecutor(threads * len(self._lanes), thread_name_prefix="batch")

    def submit(
        self, work: Work, kind: Hashable, item: Any, seconds: float, share: float = 1
    ) -> asyncio.Future[Any]:
        """Have `work` done on `item`, along with those of any waiting jobs of the same kind.

        It takes about `seconds` alone, and adds a `share` of that to a batch.
        """
        loop, lane = asyncio.get_running_loop(), self._lanes[bisect(LANES, seconds)]
        lane.waiting.append(job := _Job(work, kind, item, seconds * share, loop.create_future()))
        if lane.running < self._threads and not lane.is_due:
            lane.is_due = True
            loop.call_soon(self._dispatch, lane)  # after the other requests of this turn of the loop
        return job.answer

    async def call[T](self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that takes about so long, without holding up other requests."""
        if seconds < INLINE_SECONDS:
            return function(*arguments)
        return await self.submit(lambda *_: function(*arguments), object(), None, seconds)

    def _dispatch(self, lane: _Lane) -> None:
        lane.is_due = False
        while lane.waiting and (free := self._free_threads(lane)) > 0:
            jobs = self._take(lane, free)
            is_wide = len(jobs) == 1 and jobs[0].seconds > WIDE_SECONDS
            is_wide = is_wide and not any(other.running or other.waiting for other in self._lanes)
            lane.running += 1
            self._pool.submit(self._run, asyncio.get_running_loop(), lane, jobs, is_wide)

    def _free_threads(self, lane: _Lane) -> int:
        """A few light jobs leave one core to the event loop, which has as much to do for them."""
        seconds = sum([job.seconds for job in lane.waiting])
        is_light = seconds < min(lane.bound, len(lane.waiting) * INLINE_SECONDS)
        return max(self._threads - is_light, 1) - lane.running

    def _take(self, lane: _Lane, free: int) -> list[_Job]:
        """Remove the oldest job, and later ones of its kind up to this thread's share of the work."""
        oldest, *later = lane.waiting
        share = sum(job.seconds for job in lane.waiting) / free
        room = min(max(share, INLINE_SECONDS), lane.bound) * 1.001 - oldest.seconds
        jobs, lane.waiting = [oldest], []
        for job in later:
            if job.seconds <= room and job.kind == oldest.kind:
                jobs.append(job)
                room -= job.seconds
            else:
                lane.waiting.append(job)
        return jobs

    def _run(self, loop: asyncio.AbstractEventLoop, lane: _Lane, jobs: list[_Job], is_wide: bool) -> None:
        try:
            result = jobs[0].work([job.item for job in jobs], is_wide)
        except Exception as error:
            outcomes = list(map(_alone, jobs)) if len(jobs) > 1 else [error]
        else:
            outcomes = [result] * len(jobs)
        loop.call_soon_threadsafe(self._deliver, lane, jobs, outcomes)

    def _deliver(self, lane: _Lane, jobs: list[_Job], outcomes: list[Any]) -> None:
        lane.running -= 1
        self._dispatch(lane)
        for job, outcome in zip(jobs, outcomes, strict=True):
            if job.answer.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.answer.set_exception(outcome)
            else:
                job.answer.set_result(outcome)


def _alone(job: _Job) -> Any:
    """A job's result or its error."""
    try:
        return job.work([job.item], False)  # noqa: FBT003
    except Exception as error:
        return error
