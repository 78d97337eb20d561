"""What a mask means: a masked step is not read and leaves the state as it was."""

from keras import ops

from keras_gated.common.tensors import Tensor, Tensors


def where(mask: Tensor, kept: Tensor, other: Tensor | None = None) -> Tensor:
    """Select along the leading axes. Unlike a product, this lets no NaN through from the other side."""
    for _ in range(len(kept.shape) - len(mask.shape)):
        mask = ops.expand_dims(mask, -1)
    return ops.where(mask, kept, ops.zeros((), kept.dtype) if other is None else other)


def hold(mask: Tensor | None, new: Tensors, old: Tensors) -> list[Tensor]:
    """The state after a step that only the rows in `mask` take."""
    return [n if mask is None else where(mask, n, o) for n, o in zip(new, old, strict=True)]


def has_stepped(mask: Tensor, reverse: bool = False) -> Tensor:
    """For each step, whether it or one that is processed before it is valid."""
    counts = ops.cumsum(is_step := ops.cast(mask, "int32"), axis=1)
    return (counts[:, -1:] - counts + is_step if reverse else counts) > 0


def packing(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Indices along time that move each row's valid steps to its front, and the count up to each step."""
    counts, steps = ops.cumsum(ops.cast(mask, "int32"), axis=1), ops.shape(mask)[1]
    # No two keys are equal, as runtimes differ in how they order ties.
    keys = ops.arange(steps, dtype="int32") + ops.cast(ops.logical_not(mask), "int32") * steps
    return ops.argsort(keys, axis=1), counts
