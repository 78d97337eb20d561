"""What the tasks that continue a record share, and the one that does so with tokens."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from copy import replace
from dataclasses import KW_ONLY, dataclass

import numpy as np

from serving.errors import ModelError, ServingError, check_count
from serving.runtime import batching
from serving.runtime.decoding import beams, sampling
from serving.runtime.decoding.classes import Spelling
from serving.runtime.decoding.rollout import Feedback, Rollout, Search, advance
from serving.runtime.decoding.scores import likeliest
from serving.runtime.engine import Engine, Threads
from serving.runtime.records import Record, describe_shape
from serving.runtime.tasks import Task
from serving.signature import NEW_TIME_AXIS, Tensor

# A batch has enough beams to pay for reading the weights, and enough scores to pay for Python's part.
GOOD_BEAMS, GOOD_SCORES = 80, 2**15


class Continue(Task):
    """The model reads each record, and is then fed its own outputs."""

    output: str | None

    @abstractmethod
    def feedback(self, engine: Engine) -> Feedback:
        """How the model is fed. Raises ModelError if it cannot be."""

    @abstractmethod
    def rollouts(self, engine: Engine, records: Sequence[Record]) -> Iterator[Rollout]:
        """Begin to continue records that `read` has run."""

    def inputs(self, engine: Engine) -> Sequence[Tensor]:
        """A record may be longer than the model's window."""
        fed = self.feedback(engine).input
        return [fed if tensor.name == fed.name else tensor for tensor in engine.signature.inputs]

    def total_steps(self, engine: Engine, steps: int) -> int:
        feedback, added = self.feedback(engine), self.added_steps
        return steps + added * ((feedback.window or steps + added) if feedback.runs_again else 1)

    def read(self, engine: Engine, records: Sequence[Record], threads: Threads) -> None:
        """Give each record the model's outputs after its last step, and any state that is carried."""
        feedback = self.feedback(engine)
        position, first = feedback.position, -feedback.window
        for record in records:
            if not len(record.arrays[position]):
                record.fault = "it has no tokens to continue from. Give at least one."
            elif not feedback.runs_again:
                record.state = record.state or engine.initial
            elif record.state:
                record.fault = (
                    "the model carries no state. Give all its steps, and no `states` or `sequence_id`."
                )
            else:
                record.arrays = [
                    x[first:] if index == position else x for index, x in enumerate(record.arrays)
                ]
        if feedback.engine is not engine:
            _add_context(engine, [record for record in records if not record.fault], threads)
        feedback.engine.run([record for record in records if not record.fault], threads, last_step=True)
        index = engine.signature.outputs.index(feedback.output)
        for record in records:
            if not record.fault and record.outputs[index].ndim > len(feedback.output.step_shape):
                record.outputs, record.fault = (), "the model gives it no step to continue from. Give more."

    def run(self, engine: Engine, records: Sequence[Record], threads: Threads = "any") -> None:
        def complete(rollout: Rollout) -> None:
            while not rollout.is_done:
                advance([rollout], session)

        self.read(engine, records, threads)
        rollouts = list(self.rollouts(engine, records))
        model = engine.decoder.model
        session = model.wide if len(rollouts) == 1 and threads == "any" else model.narrow
        model.spread(complete, rollouts)


def _add_context(engine: Engine, records: Sequence[Record], threads: Threads) -> None:
    """Run the encoder, and put its outputs after each record's arrays."""
    is_source = [not feed.is_streamed for feed in engine.signature.feeds]
    sources = [Record(list(itertools.compress(record.arrays, is_source))) for record in records]
    for record, source in zip(records, engine.encoder.run(sources, threads), strict=True):
        record.arrays, record.fault = [*record.arrays, *source.outputs], source.fault


def batches_of(feedback: Feedback, records: Sequence[Record], most: int) -> Iterator[Sequence[Record]]:
    """Group the sound records into those that can share a rollout."""
    signature, sound = feedback.engine.signature, [record for record in records if not record.fault]
    fed = feedback.position
    if feedback.runs_again:  # a rollout pads nothing
        signature = replace(signature, batching="equal") if signature.batching == "padded" else signature
    else:
        for record in sound:  # from here on, a step at a time
            record.arrays = [
                array[:1] if index == fed else array for index, array in enumerate(record.arrays)
            ]
    for batch in batching.plan(signature, sound) if sound else ():
        yield from (batch[start : start + most] for start in range(0, len(batch), most))


@dataclass(frozen=True)
class Generate(Continue):
    """Continue each prompt with tokens. The arguments are those of `Predictor.generate`.

    The outputs are `tokens` and, if the export has a vocabulary or class names, their `text`.
    """

    max_tokens: int
    _: KW_ONLY
    temperature: float | None = None
    top_k: int | None = None
    stop_token: int | None = None
    seed: int | Sequence[int] | None = None
    output: str | None = None
    beam_size: int = 1
    length_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_count("max_tokens", self.max_tokens)
        check_count("beam_size", self.beam_size)
        check_count("top_k", 1 if self.top_k is None else self.top_k)
        sampling.check_seed(self.seed)
        if not 0 <= self._temperature < math.inf:
            raise ServingError(f"temperature must be 0 (greedy) or more, not {self.temperature}.")
        if not 0 <= self.length_penalty <= 10:
            raise ServingError(f"length_penalty must be from 0 to 10, not {self.length_penalty}.")
        if self.beam_size > 1 and self._temperature:
            raise ServingError("Beam search does not sample. Leave out temperature, top_k and seed.")

    @property
    def _temperature(self) -> float:
        if self.temperature is None:
            return 0.0 if self.top_k is None and self.seed is None else 1.0
        return self.temperature

    @property
    def added_steps(self) -> int:
        return self.max_tokens * self.beam_size

    def feedback(self, engine: Engine) -> Feedback:
        return Feedback.of(engine, self.output, carries_steps=True)

    def outputs(self, engine: Engine) -> Sequence[Tensor]:
        feedback = self.feedback(engine)
        source, scores = feedback.input, feedback.output.step_shape
        size = (scores[0] or 0) if len(scores) == 1 else 0
        if size < 2 or not (_is_one_hot(feedback) or set(source.step_shape) <= {1}):
            raise ModelError(
                "To generate, the input holds tokens or one-hot rows and the output a score for each token. "
                f"This model maps {describe_shape(source)} to {describe_shape(feedback.output)}. "
                "Try `forecast`."
            )
        if size > (source.vocabulary or size):
            raise ModelError(
                f"The model scores {size} tokens but reads only {source.vocabulary}, so cannot go on."
            )
        if self.stop_token is not None and self.stop_token not in range(size):
            raise ServingError(f"stop_token must be a token from 0 to {size - 1}, not {self.stop_token!r}.")
        return self.spelling(engine).tensors(Tensor("tokens", "int64", (None,), NEW_TIME_AXIS))

    def spelling(self, engine: Engine) -> Spelling:
        feedback = self.feedback(engine)
        return Spelling.of(feedback.output, feedback.input.text)

    def rollouts(self, engine: Engine, records: Sequence[Record]) -> Iterator[Rollout]:
        feedback, most = self.feedback(engine), batching.MAX_ROWS
        if self.beam_size > 1:
            size = feedback.output.shape[-1] or 1
            most = max(max(GOOD_BEAMS, GOOD_SCORES // size) // self.beam_size, 1)
        outputs = self.spelling(engine).outputs
        return (
            Rollout(feedback, batch, self._search, outputs) for batch in batches_of(feedback, records, most)
        )

    def _search(self, rollout: Rollout, scores: np.ndarray) -> Search:
        """Turn the tokens that are chosen into steps of the model's input."""
        is_one_hot, size = _is_one_hot(rollout.feedback), scores.shape[1]
        shape = (-1, 1, *[1] * len(rollout.feedback.input.step_shape))
        if self.beam_size > 1:
            options = self.beam_size, self.max_tokens, self.stop_token, self.length_penalty
            chooser: Search = beams.search(scores, *options)
        else:
            chooser = self._sample(rollout, scores)
        try:
            tokens, rows = next(chooser)
            while True:
                steps = tokens[:, None, None] == np.arange(size) if is_one_hot else tokens.reshape(shape)
                tokens, rows = chooser.send((yield steps, rows))
        except StopIteration as stop:
            return stop.value

    def _sample(self, rollout: Rollout, scores: np.ndarray) -> Search:
        count, places, sample = len(scores), np.arange(len(scores)), None
        if self._temperature:
            seeds = [sampling.record_seed(self.seed, record.position) for record in rollout.records]
            sample = sampling.Sampler(self._temperature, self.top_k, seeds)
        for step in range(1, self.max_tokens + 1):
            best = likeliest(scores)
            tokens, going = sample(scores, places) if sample else best, None
            if self.stop_token is not None and self.stop_token in tokens:
                going = np.flatnonzero(tokens != self.stop_token)
                places, tokens = places[going], tokens[going]
            rollout.chosen.append((places, tokens))
            if step == self.max_tokens or not len(places):
                break
            scores = yield tokens, going
        owners, kept = map(np.concatenate, zip(*rollout.chosen, strict=True))
        by_row = kept[owners.argsort(kind="stable")].astype(np.int64, copy=False)
        return np.split(by_row, np.bincount(owners, minlength=count).cumsum()[:-1])


def _is_one_hot(feedback: Feedback) -> bool:
    return feedback.input.vocabulary is None and feedback.input.step_shape == feedback.output.step_shape
