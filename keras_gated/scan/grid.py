"""Cuts a batch into shards of rows, one a core, and each shard into chunks of steps."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_gated.scan import nests
from keras_gated.tensors import dimensions

# A chunk holds about this many state values, so that its buffers stay in cache...
CHUNK_VALUES = 1 << 16
FRAME_CHUNK_VALUES = 1 << 17  # frames are large, and a chunk of one step would be all overhead
# ...but no fewer rows than make an efficient product, and no more steps than this.
CHUNK_ROWS = 1024
CHUNK_STEPS = 128
FRAME_CHUNK_STEPS = 8
# A shard has at least this many state values and rows: below them, a thread costs more than it gains.
SHARD_VALUES = 256
SHARD_ROWS = 4
# From this width on, XLA spreads each step's product over the cores, and each reads less of the kernel.
UNSHARDED_WIDTH = 512


def cores() -> int:
    """How many shards can run at once."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return tf.config.threading.get_inter_op_parallelism_threads() or available


class Grid:
    """The shards and chunks of one run. Each count is an int where shapes are known, else a tensor.

    Attributes:
        length: The steps in a chunk, or None if each shard is one chunk. It depends on the sequences'
            length only where that is fixed.
    """

    def __init__(self, x: tf.Tensor, state: tf.Tensor, chunked: bool, sharded: bool) -> None:
        self.batch, self.steps = dimensions(x)[:2]
        *space, width = dimensions(state)
        positions = self.batch
        for size in space[1:]:
            positions *= size
        least, most = (min, max) if isinstance(positions, int) else (tf.minimum, tf.maximum)
        worthwhile = positions // max(SHARD_VALUES // width, SHARD_ROWS)
        self.shards = (
            most(1, least(least(worthwhile, self.batch), cores()))
            if sharded and width < UNSHARDED_WIDTH
            else 1
        )
        self.length, self.chunks = None, 1
        if chunked:
            dense = len(space) == 1
            values, longest = (
                (CHUNK_VALUES, CHUNK_STEPS) if dense else (FRAME_CHUNK_VALUES, FRAME_CHUNK_STEPS)
            )
            wanted = max(values // max(width, x.shape[-1]), CHUNK_ROWS) * self.shards
            self.length = most(1, least(wanted // most(positions, 1), longest))
            self.chunks = tf.maximum(1, (self.steps + self.length - 1) // self.length)
            if isinstance(self.steps, int):  # even chunks need the least padding
                self.length = (self.steps + self.chunks - 1) // self.chunks

    def rows(self, tensors: Any, shard: Any) -> Any:
        """One shard of tensors that have a batch axis."""
        if isinstance(self.shards, int) and self.shards == 1:
            return tensors
        start, stop = (self.batch * edge // self.shards for edge in (shard, shard + 1))
        return nests.each(lambda x: x[start:stop], tensors)

    def window(self, tensors: Any, chunk: Any, reverse: bool = False) -> Any:
        """One chunk of tensors that have a time axis, in the order of processing."""
        if self.length is not None:
            start = chunk * self.length
            stop = tf.minimum(start + self.length, self.steps)
            start, stop = (self.steps - stop, self.steps - start) if reverse else (start, stop)
            tensors = nests.each(lambda x: x[:, start:stop], tensors)
        return nests.each(lambda x: tf.reverse(x, [1]), tensors) if reverse else tensors


class Stored:
    """What each pass of a TensorFlow loop kept for the reverse loop, read by index like a list."""

    def __init__(self, handle: tf.Tensor, form: Any) -> None:
        self.handle, self.form = handle, form

    def __getitem__(self, index: tf.Tensor) -> Any:
        item = tf.raw_ops.TensorListGetItem(
            input_handle=self.handle,
            index=index,
            element_shape=tf.zeros([0], tf.int32),
            element_dtype=tf.variant,
        )
        specs = nests.flatten(self.form)
        types, shapes = [s.dtype for s in specs], [s.shape for s in specs]
        return nests.pack(
            self.form, tf.raw_ops.OptionalGetValue(optional=item, output_types=types, output_shapes=shapes)
        )

    def __tf_flatten__(self) -> tuple[Any, tuple[tf.Tensor]]:
        return self.form, (self.handle,)

    @classmethod
    def __tf_unflatten__(cls, form: Any, components: tuple[tf.Tensor]) -> "Stored":
        return cls(components[0], form)


def sweep(
    count: Any, body: Callable[[Any, Any], Any], carry: Any, reverse: bool = False
) -> tuple[Any, Any, Any]:
    """Loop over `body(index, carry) -> (carry, pieces, saved)`.

    TensorFlow runs passes that do not wait for one another at the same time, which is what spreads
    shards over cores.

    Returns:
        The last carry, the pieces joined along their first axis, and each pass's `saved` by index.
    """
    if isinstance(count, int):
        passes = {}
        for index in reversed(range(count)) if reverse else range(count):
            carry, *passes[index] = body(index, carry)
        pieces, saved = zip(*(passes[index] for index in range(count)), strict=True)
        return (
            carry,
            [tf.concat(parts, 0) if count > 1 else parts[0] for parts in zip(*pieces, strict=True)],
            saved,
        )

    forms = {}

    def once(index: tf.Tensor, *flat: tf.Tensor) -> Any:
        new, pieces, saved = body(index, nests.pack(carry, flat))
        forms["saved"] = nests.specs(saved)
        return nests.flatten(new), list(pieces), nests.flatten(saved)

    # The body is traced first, as the loop must know what it will collect.
    start = nests.flatten(carry)
    traced = tf.function(once, autograph=False).get_concrete_function(
        tf.TensorSpec((), tf.int32), *nests.specs(start)
    )
    samples = traced.structured_outputs[1]

    def step(done: tf.Tensor, flat: Any, arrays: Any, store: tf.TensorArray) -> Any:
        index = count - 1 - done if reverse else done
        flat, pieces, saved = traced(index, *flat)
        for tensor, first in zip(flat, start, strict=True):
            tensor.set_shape(first.shape)
        if saved:
            store = store.write(index, tf.raw_ops.OptionalFromValue(components=saved))
        return done + 1, flat, [a.write(index, p) for a, p in zip(arrays, pieces, strict=True)], store

    arrays = [tf.TensorArray(sample.dtype, count, infer_shape=False) for sample in samples]
    state = (tf.constant(0), start, arrays, tf.TensorArray(tf.variant, count, element_shape=()))
    _, final, arrays, store = tf.while_loop(
        lambda done, *_: done < count, step, state, parallel_iterations=cores() + 1
    )
    joined = [array.concat() for array in arrays]
    for tensor, sample in zip(joined, samples, strict=True):
        tensor.set_shape([None, *sample.shape[1:]])
    return (
        nests.pack(carry, final),
        joined,
        Stored(store.flow, forms["saved"]) if nests.flatten(forms) else (),
    )
