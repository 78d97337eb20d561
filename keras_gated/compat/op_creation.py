"""The patch of a graph's `_create_op_internal`, by which each traced operation can be seen and changed."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_gated.compat.patch import require_effect
from keras_gated.compat.private_tf import FuncGraph

Create = Callable[[Sequence[tf.Tensor]], tf.Operation]
Attributes = Mapping[str, tf.compat.v1.AttrValue]
Interceptor = Callable[[str, Sequence[tf.Tensor], Attributes, Create], tf.Operation]
"""Makes an operation of some type, usually by calling `create` with the same inputs or others."""

_active = contextvars.ContextVar[tuple[tuple[tf.Graph, Interceptor], ...]]("interceptors", default=())


def intercepting(*interceptors: Interceptor) -> contextlib.AbstractContextManager[None]:
    """Have interceptors make each operation that this thread adds to the graph that is being traced.

    The last one is asked first, and its `create` asks the one before it. Tapes see the inputs that they
    chose.
    """
    _check_once()
    return _intercepting(interceptors)


@contextlib.contextmanager
def _intercepting(interceptors: Sequence[Interceptor]) -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()

    def create(kind: str, inputs: Sequence[tf.Tensor], *args: Any, **kwargs: Any) -> tf.Operation:
        def ask(chain: list[Interceptor], given: Sequence[tf.Tensor]) -> tf.Operation:
            if not chain:
                return FuncGraph._create_op_internal(graph, kind, list(given), *args, **kwargs)
            return chain[-1](kind, given, kwargs.get("attrs") or {}, functools.partial(ask, chain[:-1]))

        return ask([interceptor for target, interceptor in _active.get() if target is graph], inputs)

    graph._create_op_internal = create
    token = _active.set((*_active.get(), *((graph, interceptor) for interceptor in interceptors)))
    try:
        yield
    finally:
        _active.reset(token)


@functools.cache
def _check_once() -> None:
    kinds = []

    def note(kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, create: Create) -> tf.Operation:
        kinds.append(kind)
        return create(inputs)

    def trace(x: tf.Tensor) -> tf.Tensor:
        with _intercepting([note]):
            return tf.tanh(x)

    with tf.init_scope():
        tf.function(trace, autograph=False).get_concrete_function(tf.TensorSpec([None]))
    require_effect(has_fired="Tanh" in kinds, patched="the making of TensorFlow's operations")
