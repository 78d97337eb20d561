"""Takes a request through its model, in batches that it shares with others."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from serving import jsonio
from serving.runtime.decoding.rollout import Rollout, advance
from serving.runtime.generation import Continue, Generate
from serving.runtime.records import Record
from serving.runtime.tasks import CtcProgress, DecodeCtc, OnePass, Predict
from serving.server import costs, flow, protocol, shorthands
from serving.server.batcher import Batcher
from serving.server.limits import CLIENT_LEFT, Limits, Refusal
from serving.server.live import LiveStream, LiveStreams
from serving.server.rows import RequestRows, raise_fault
from serving.server.served import Served, ServedSequences

# Generations run for this long at a time. Then new ones join them, and their tokens go out.
SLICE_SECONDS = 2e-3

OnSlice = Callable[[Rollout], Awaitable[None]]


class Inference:
    """Use it from the event loop only. `on_batch` is given a model's name and a batch's rows."""

    def __init__(
        self, batcher: Batcher, limits: Limits, streams: LiveStreams, on_batch: Callable[[str, int], None]
    ) -> None:
        self._batcher, self._limits, self._streams, self._on_batch = batcher, limits, streams, on_batch

    async def answer(
        self, model: Served, request: protocol.Request, stream: LiveStream | None, on_slice: OnSlice
    ) -> protocol.Answer:
        """Run a request. `on_slice` is called as a generation goes on, and may end it by raising."""
        if isinstance(model, ServedSequences):
            return await self._sequences(model, request, stream, on_slice)
        blocks, last = await flow.answer(self._batcher, self._limits, model, request, stream)
        self._on_batch(model.name, len(blocks["flow"]))
        seconds = blocks["flow"].size * costs.COMPUTED_VALUE
        answer = await self._batcher.call(seconds, protocol.encode, model.about, request, blocks)
        if stream and last:
            self._streams.require_room(stream, last)
            stream.last_frame = last
        return answer

    async def _sequences(
        self, model: ServedSequences, request: protocol.Request, stream: LiveStream | None, on_slice: OnSlice
    ) -> protocol.Answer:
        call, task, reading = self._batcher.call, request.task, _reading_seconds(model, request)
        rows = await call(reading, RequestRows, model, request, self._limits)
        if stream:
            model.engine.require_streaming()
            if rows.count != 1:
                raise Refusal(f"A request of a stream holds one row, not {rows.count}.")
            if task.beam_size > 1 and isinstance(task, OnePass):
                raise Refusal("A stream is decoded greedily. Leave out beam_size.")
        ctc = stream.ctc if stream else CtcProgress()
        for part in rows.parts:
            records = await call(
                reading / len(rows.parts) + len(part) * costs.PYTHON_ITEM, rows.records, part
            )
            if stream:
                stream.lend(records[0])
            if isinstance(task, Continue):
                try:
                    await self._continue(model, task, records, on_slice)
                except Refusal as error:
                    if stream and error.status == CLIENT_LEFT:
                        stream.keep(records[0], ctc)
                    raise
            elif isinstance(task, OnePass):
                seconds = sum([model.seconds(record.arrays) for record in records])
                kind = model, stream is None
                await self._batcher.submit(partial(self._run, model), kind, records, seconds)
                if stream and isinstance(task, DecodeCtc):
                    raise_fault(records)
                    ctc = await call(seconds, task.decode_chunk, model.engine, records[0], ctc)
                elif type(task) is not Predict or len(model.outputs) > len(model.signature.outputs):
                    await self._decode(model, task, records)
            size = sum([output.size for record in records for output in record.outputs])
            is_ranked = any(asked.classification for asked in request.outputs.values())
            seconds = size * (costs.STEP if is_ranked else costs.COPIED_VALUE) + len(part) * costs.STEP
            await call(seconds, rows.keep, records)
        size *= len(rows.parts)
        encode = shorthands.text_answer if request.is_plain else protocol.encode
        answer = await call(size * costs.COMPUTED_VALUE, lambda: encode(model.about, request, rows.blocks()))
        if stream:
            stream.keep(records[0], ctc)
        return answer

    async def _decode(self, model: ServedSequences, task: OnePass, records: list[Record]) -> None:
        def together(requests: list[list[Record]], _: bool) -> None:
            _together(partial(task.decode, model.engine), requests)

        raise_fault(records)
        steps = [len(output) for record in records for output in record.outputs if output.ndim > 1]
        if task.beam_size > 1:  # a step of a search takes hardly longer for many rows
            unshared = sum(steps) * task.beam_size * costs.STEP
            seconds = max(*steps, 1) * 5 * costs.PYTHON_ITEM + unshared
            await self._batcher.submit(together, (model, task), records, seconds, unshared / seconds)
        else:
            seconds = len(records) * costs.PYTHON_ITEM + sum(steps) * costs.STEP
            await self._batcher.call(seconds, task.decode, model.engine, records)

    async def _continue(
        self, model: ServedSequences, task: Continue, records: list[Record], on_slice: OnSlice
    ) -> None:
        seconds = sum([model.seconds(record.arrays) for record in records])
        await self._batcher.submit(
            partial(self._read, model, task), (model, type(task), task.output), records, seconds
        )
        raise_fault(records)
        rollouts = await self._batcher.call(
            len(records) * 10 * costs.PYTHON_ITEM, lambda: list(task.rollouts(model.engine, records))
        )
        for rollout in rollouts:
            step = model.seconds(rollout.records[0].arrays)
            while True:
                raise_fault(records)
                await on_slice(rollout)
                if rollout.is_done:
                    break
                await self._batcher.submit(
                    partial(self._roll, model), rollout.kind, rollout, rollout.rows * step
                )

    def _run(self, model: ServedSequences, requests: list[list[Record]], is_wide: bool) -> None:
        self._on_batch(model.name, sum(map(len, requests)))
        _together(partial(model.engine.run, threads="any" if is_wide else "caller"), requests)

    def _read(
        self, model: ServedSequences, task: Continue, requests: list[list[Record]], is_wide: bool
    ) -> None:
        self._on_batch(model.name, sum(map(len, requests)))
        _together(partial(task.read, model.engine, threads="any" if is_wide else "caller"), requests)

    def _roll(self, model: ServedSequences, rollouts: list[Rollout], is_wide: bool) -> None:
        decoder = model.engine.decoder.model
        session = decoder.wide if is_wide else decoder.narrow
        deadline = time.perf_counter() + SLICE_SECONDS
        self._on_batch(model.name, sum(rollout.rows for rollout in rollouts))
        rollouts = [rollout for rollout in rollouts if not rollout.is_done]  # as after a batch that failed
        while rollouts and time.perf_counter() < deadline:
            advance(rollouts, session)
            # One that has dropped a record at fault has begun anew, and no longer has the others' shapes.
            rollouts = [rollout for rollout in rollouts if not (rollout.is_done or rollout.has_faults)]


class TokenEvents:
    """Writes a generation's tokens as server-sent events, each once."""

    def __init__(self, model: Served, request: protocol.Request) -> None:
        task, self._is_plain = request.task, request.is_plain
        if not isinstance(task, Generate) or task.beam_size > 1 or not isinstance(model, ServedSequences):
            raise Refusal("Only greedy or sampled generation has its tokens one by one. Send this to /infer.")
        self._opening, self._spelling = protocol.opening(model.about, request), task.spelling(model.engine)
        self._rollout: Rollout | None = None
        self._sent = 0

    def new(self, rollout: Rollout) -> bytes:
        """The events for the tokens that have been chosen since the last call."""
        first = self._sent if rollout is self._rollout else 0
        self._rollout, self._sent, events = rollout, len(rollout.chosen), []
        for step, (places, tokens) in enumerate(rollout.chosen[first:], first):
            for place, token in zip(places.tolist(), tokens.tolist(), strict=True):
                fields: dict[str, object] = {"row": rollout.records[place].position, "token": token}
                if self._spelling.names:
                    fields["text"] = (self._spelling.separator if step else "") + self._spelling.name(token)
                events.append(self.event(**fields))
        return b"".join(events)

    def event(self, **fields: object) -> bytes:
        if self._is_plain:
            fields["text_output"] = fields.pop("text", "")
        return b"data: %b,%b\n\n" % (self._opening, jsonio.dumps(fields)[1:])


def _together(work: Callable[[list[Record]], object], requests: list[list[Record]]) -> None:
    """Work on the records of several requests at once. If that fails, they are as they were before."""
    records = [record for request in requests for record in request]
    before = [(record.arrays, record.state, record.outputs, record.future) for record in records]
    try:
        work(records)
    except Exception:
        for record, fields in zip(records, before, strict=True):
            (record.arrays, record.state, record.outputs, record.future), record.fault = fields, None
        raise


def _reading_seconds(model: ServedSequences, request: protocol.Request) -> float:
    if not model.engine.takes_text:
        return sum([block.size for block in request.tensors.values()]) * costs.COPIED_VALUE
    strings = sum(block.size for block in request.tensors.values())
    return request.size * costs.STEP / 10 + strings * costs.PYTHON_ITEM  # a word has some ten bytes
