"""A linear-chain conditional random field."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_gated.cells.recurrence import Recurrence
from keras_gated.common import arguments
from keras_gated.common.tensors import Tensor, Tensors, dimensions
from keras_gated.common.types import Shape
from keras_gated.compat import private
from keras_gated.layers.rnn import step_mask
from keras_gated.loop import masks, plain
from keras_gated.loop.interface import Loop, Run


class Chain(NamedTuple):
    """The scores of a batch's paths. A path passes over masked steps.

    Attributes:
        emissions: Of shape (batch, steps, tags).
        transitions: From the row's tag to the column's.
        start, end: Of each tag as a path's first and last.
        loop: Runs the recurrences.
    """

    emissions: Tensor
    transitions: Tensor
    start: Tensor
    end: Tensor
    mask: Tensor | None
    loop: Loop

    def best_path(self) -> Tensor:
        """One-hot rows, by the Viterbi algorithm. The scores run backwards, and the choices forwards."""
        count = self.emissions.shape[-1]
        tags = ops.arange(count, dtype="int32")

        def choose(scores: Tensor, state: Tensors) -> Tensors:
            scores = scores + state[1]
            best = ops.min(ops.where(scores >= ops.max(scores, -1, keepdims=True), tags, count - 1), -1)
            return [
                ops.cast(ops.expand_dims(best, -1) == tags, scores.dtype),
                ops.take(self.transitions, best, 0),
            ]

        first = self._for_each_row(self.start)
        path = self._scan(
            choose, self.emissions + self._ahead(ops.max), [ops.zeros_like(first), first], reverse=False
        )
        total = ops.sum(self.emissions, (1, 2), keepdims=True) + ops.sum(self.transitions)
        path = ops.where(ops.isnan(total), total, path)
        return path if self.mask is None else masks.where(self.mask, path)

    def step_losses(self, tags: Tensor) -> Tensor:
        """-log p(tag | the tags before it, all emissions). A row's sum is its negative log-likelihood."""
        tags = self._as_integers(tags)
        if self.mask is None:
            before, is_first = ops.roll(tags, 1, 1), ops.arange(dimensions(tags)[1])[None] == 0
        else:
            order, counts = masks.packing(self.mask)
            packed = ops.take_along_axis(tags, order, 1)
            before, is_first = ops.take_along_axis(packed, ops.maximum(counts - 2, 0), 1), counts <= 1
        before = ops.clip(before, 0, self.transitions.shape[0] - 1)  # the loss names a tag out of range
        entering = ops.where(is_first[..., None], self.start, ops.take(self.transitions, before, 0))
        logits = entering + self.emissions + self._ahead(ops.logsumexp)
        losses = ops.sparse_categorical_crossentropy(tags, logits, from_logits=True)
        return losses if self.mask is None else masks.where(self.mask, losses)

    def is_tied(self, tolerance: float) -> Tensor:
        """The steps at which another path scores as much, within a share of the row's largest emission."""
        backwards = self._replace(transitions=ops.transpose(self.transitions), end=self.start)
        best = self.emissions + self._ahead(ops.max) + backwards._ahead(ops.max, reverse=False)
        first, second = ops.unstack(ops.top_k(best, 2)[0], axis=-1)
        scale = ops.maximum(ops.max(ops.abs(self.emissions), (1, 2)), 0.1)
        return first - second < tolerance * scale[:, None]

    def _ahead(self, combine: Callable[..., Tensor], reverse: bool = True) -> Tensor:
        """For each step and tag, the combined score of the ways to go on, but for a constant in each step."""

        def step(emissions: Tensor, state: Tensors) -> Tensors:
            scores = combine(self.transitions + ops.expand_dims(emissions + state[1], 1), -1)
            return [state[1], scores - ops.max(scores, -1, keepdims=True)]

        return self._scan(step, self.emissions, [self._for_each_row(self.end)] * 2, reverse)

    def _scan(
        self, step: Callable[[Tensor, Tensors], Tensors], x: Tensor, state: Tensors, reverse: bool
    ) -> Tensor:
        recurrence = Recurrence(lambda xs, old, *_: (list(step(xs[0], old)), {}), [x], [None])
        return self.loop(Run(recurrence, state, self.mask, reverse, sequences=True)).outputs

    def _for_each_row(self, scores: Tensor) -> Tensor:
        return ops.zeros([dimensions(self.emissions)[0], scores.shape[0]], scores.dtype) + scores

    def _as_integers(self, tags: Tensor) -> Tensor:
        tags = ops.convert_to_tensor(tags)
        _, steps, count = self.emissions.shape
        if len(tags.shape) == 3 and tags.shape[-1] not in (None, 1, count):
            raise ValueError(
                f"A CRF of {count} tags takes one-hot rows of that width. Received {tags.shape}."
            )
        if len(tags.shape) == 3:
            tags = tags[..., 0] if tags.shape[-1] == 1 else ops.argmax(tags, -1)
        if len(tags.shape) != 2 or (steps and tags.shape[1] not in (None, steps)):
            raise ValueError(f"A CRF's targets have a tag for each step. Received the shape {tags.shape}.")
        tags = ops.cast(tags, "int32")
        return tags if self.mask is None else masks.where(self.mask, tags)


class _NoLogits:
    """Stands where Keras's cross-entropies look for logits, as they would find no gradient in a path."""

    def __tf_tensor__(self, *_: Any, **__: Any) -> None:
        raise ValueError("A CRF gives its best path, and no probabilities. Compile with loss=kg.CRF.loss.")


def chain_of(output: Tensor) -> Chain | None:
    """What a tensor was decoded from, if it is the output of a `CRF`."""
    return private.get_tensor_attr(output, "crf_chain")


def with_step_losses(output: Tensor, losses: Callable[[Tensor], Tensor]) -> Tensor:
    """Tell `CRF.loss` how to score a tensor against tags."""
    private.set_tensor_attr(output, "crf_losses", losses)
    private.set_logits(output, _NoLogits())
    return output


@keras.saving.register_keras_serializable("keras_gated")
def crf_loss(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """The negative log-likelihood of integer or one-hot tags, as a share for each step.

    A step's share is -log p(its tag | the tags before it), so a sequence's shares sum to the whole, and
    Keras's mean is the loss for each unmasked step.
    """
    if (losses := private.get_tensor_attr(y_pred, "crf_losses")) is None:
        if private.in_symbolic_scope():  # where Keras only builds the loss
            return y_pred[..., 0]
        raise ValueError(
            "`CRF.loss` takes the very tensor that a CRF returned. Make the CRF the model's last layer, and "
            "in a loop of your own, call the model and the loss inside the same `tf.function`."
        )
    return losses(y_true)


@keras.saving.register_keras_serializable("keras_gated")
class CRF(keras.Layer):
    """A linear-chain conditional random field (Lafferty et al. 2001). A path of tags y has the score

        s(y) = start[y[0]] + sum over t of (x[t] W + b)[y[t]] + sum over t of transitions[y[t-1], y[t]]
               + end[y[-1]]

    and the probability exp(s(y)) / Z. The layer returns the best path as one-hot rows, so `argmax` and
    accuracy work as on a softmax. Train it with `loss=kg.CRF.loss`. Masked steps are passed over, and give
    zeros. It computes in float32 under mixed precision too.

    Args:
        units: The number of tags. If it is None, the input already holds each tag's score, and there is no
            W or b.

    Shapes:
        input: (batch, steps, features), with an optional `mask` of (batch, steps).
        output: (batch, steps, tags).
        weights: `kernel` (features, tags), `bias` (tags,), `transitions` (tags, tags), `start` and `end`
            (tags,).

    Example:
        >>> tuple(kg.CRF(5)(keras.ops.ones((2, 7, 3))).shape)
        (2, 7, 5)
    """

    loss = staticmethod(crf_loss)

    def __init__(self, units: int | None = None, **kwargs: Any) -> None:
        policy = keras.dtype_policies.get(kwargs.pop("dtype", None))
        super().__init__(dtype="float64" if policy.compute_dtype == "float64" else "float32", **kwargs)
        self.units = None if units is None else arguments.count("units", units)
        self.supports_masking = True
        self.loop: Loop = plain.loop

    def build(self, input_shape: Shape) -> None:
        tags = self.units or input_shape[-1] or 0
        if len(input_shape) != 3 or tags < 2:
            raise ValueError(
                f"'{self.name}' takes (batch, steps, features), and needs two tags or more. Received: "
                f"{tuple(input_shape)}. Set return_sequences=True on the recurrent layer before it."
            )
        if self.units:
            self.kernel = self.add_weight(
                name="kernel", shape=(input_shape[-1], tags), initializer="glorot_uniform"
            )
            self.bias = self.add_weight(name="bias", shape=(tags,), initializer="zeros")
        self.transitions, self.start, self.end = (
            self.add_weight(name=name, shape=shape, initializer=keras.initializers.RandomUniform(-0.1, 0.1))
            for name, shape in (("transitions", (tags, tags)), ("start", (tags,)), ("end", (tags,)))
        )

    def call(self, inputs: Tensor, mask: Tensor | None = None, lengths: Tensor | None = None) -> Tensor:
        mask = step_mask(mask)
        if lengths is not None:
            valid = ops.arange(dimensions(inputs)[1], dtype="int32") < lengths[:, None]
            mask = valid if mask is None else ops.logical_and(mask, valid)
        x = inputs if mask is None else masks.where(mask, inputs)
        emissions = ops.matmul(x, self.kernel) + self.bias if self.units else x
        weights = (ops.convert_to_tensor(private.read(w)) for w in (self.transitions, self.start, self.end))
        chain = Chain._make((emissions, *weights, mask, self.loop))
        path = chain.best_path()
        private.set_tensor_attr(path, "crf_chain", chain)
        return with_step_losses(path, chain.step_losses)

    def compute_output_shape(self, input_shape: Shape) -> Any:
        return (*input_shape[:2], self.units or input_shape[2])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units}
