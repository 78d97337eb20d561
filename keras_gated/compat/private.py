"""Every private Keras name that the package uses. tests/test_private.py pins each one."""

import contextlib
import functools
import inspect
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
from keras.src import backend
from keras.src.backend.common.autocast_scope import AutocastScope
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell
from keras.src.saving import saving_lib
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.utils.naming import to_snake_case
from keras.src.utils.tracking import DotNotTrackScope as untracked

__all__ = [
    "AutocastScope",
    "DataAdapter",
    "DropoutRNNCell",
    "get_keras_mask",
    "get_tensor_attr",
    "in_symbolic_scope",
    "set_keras_mask",
    "set_tensor_attr",
    "to_snake_case",
    "untracked",
]

Tensor = Any


def fused_lstm(*arguments: Any, **options: Any) -> Any:
    """What the stock LSTM tries before its loop. Raises NotImplementedError where the backend has none."""
    return backend.rnn.lstm(*arguments, **options)


def fused_gru(*arguments: Any, **options: Any) -> Any:
    return backend.rnn.gru(*arguments, **options)


def backend_math() -> types.ModuleType:
    """The module in which `keras.ops` and Keras's layers look up `stft` and `istft` at each call."""
    return backend.ops.math


def set_logits(probabilities: Tensor, logits: Any) -> None:
    """Give Keras's cross-entropies on TensorFlow what they read in place of a tensor."""
    set_tensor_attr(probabilities, "_keras_logits", logits)


def has_cudnn() -> bool:
    return bool(
        backend.rnn.cudnn_ok(keras.activations.tanh, keras.activations.sigmoid, unroll=False, use_bias=True)
    )


def read(weight: keras.Variable) -> Tensor:
    """A weight's value now, as a tensor. On TensorFlow, `value` is the variable itself."""
    return weight.__tf_tensor__() if hasattr(weight, "__tf_tensor__") else weight.value


def without_updates(layer: keras.Layer) -> keras.StatelessScope:
    """A scope in which nothing that is assigned lasts, and the layer's variables keep their values."""
    with AutocastScope(None):
        return keras.StatelessScope([(v, v.value) for v in layer.variables], collect_losses=True)


@functools.cache
def layer_attributes() -> frozenset[str]:
    """The attributes in which Keras keeps its books on a layer."""
    layer = keras.layers.Identity(name="blank")
    return frozenset(vars(layer)) | {"_called", "_build_shapes_dict"}


# What Keras, TensorFlow's tracking and this package note on an object while it is used.
_BOOKKEEPING = (
    *("_self_", "_tracke", "_auto_config", "_compile_config", "_compiled_trainable_state", "_called"),
    *("_losses", "_loss_ids", "_inbound_nodes", "_outbound_nodes", "_nodes", "_call_signature"),
    *("_initial_epoch", "history", "stop_", "_scratch", "feature_names"),
    *("train_function", "test_function", "predict_function"),
)


def settings(instance: Any) -> dict[str, Any]:
    """The attributes of a layer, or of another of Keras's objects, on which what it computes may depend."""
    attributes = getattr(instance, "__dict__", {})
    return {k: v for k, v in attributes.items() if k != "build" and not k.startswith(_BOOKKEEPING)}


def shallow_copy(original: Any) -> Any:
    """Another object with the same attributes. Keras has `copy.copy` save and load its objects."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original))
    return copy


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """A layer and every layer inside it."""
    return layer._flatten_layers()


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that a layer holds directly, in order."""
    return layer._flatten_layers(include_self=False, recursive=False)


def added_losses(model: keras.Layer) -> list[tuple[keras.Layer, Tensor]]:
    """What each layer gave to `add_loss` in the last call. Its weights' regularizers are not among them."""
    return [(layer, loss) for layer in all_layers(model) for loss in layer._losses]


@contextlib.contextmanager
def diverting_losses(layer: keras.Layer) -> Iterator[list[Tensor]]:
    """Yield a list that ends up with what the layer and those inside it give to `add_loss` meanwhile."""
    scope, diverted = get_stateless_scope(), list[Tensor]()
    lists = [scope.losses] if scope else [part._losses for part in all_layers(layer)]
    counts = list(map(len, lists))
    yield diverted
    for losses, count in zip(lists, counts, strict=True):
        diverted += losses[count:]
        del losses[count:]


def keep_masked_softmax_uniform(layer: Any) -> None:
    """Have `Softmax` or an attention layer lower its masked scores, and not set their weights to zero too."""

    def lowered(scores: Tensor, mask: Tensor | None) -> Tensor:
        lowest = -65504.0 if keras.backend.standardize_dtype(scores.dtype) == "float16" else -1e9
        return scores if mask is None else keras.ops.where(keras.ops.cast(mask, "bool"), scores, lowest)

    def call(inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return type(layer).call(layer, lowered(inputs, mask))

    def apply_scores(scores: Tensor, value: Tensor, scores_mask: Any = None, training: Any = False) -> Any:
        mask = (
            scores_mask[:, None] if scores_mask is not None and len(scores_mask.shape) == 2 else scores_mask
        )
        return type(layer)._apply_scores(layer, lowered(scores, mask), value, None, training)

    def masked_softmax(scores: Tensor, mask: Tensor | None = None) -> Tensor:
        while mask is not None and len(mask.shape) < len(scores.shape):
            mask = keras.ops.expand_dims(mask, -2 * len(layer._attention_axes) - 1)
        return type(layer)._masked_softmax(layer, lowered(scores, mask))

    if isinstance(layer, keras.layers.Softmax):
        vars(layer)["call"] = call
    elif isinstance(layer, keras.layers.Attention):
        vars(layer)["_apply_scores"] = apply_scores
    else:
        vars(layer)["_masked_softmax"] = masked_softmax


def load_layers(places: Sequence[tuple[keras.Layer, str]], weights: Path, assets: Path | None) -> None:
    """Fill layers from their groups in one of Keras 3's weight files, and from its folder of assets."""
    store, visited = saving_lib.H5IOStore(str(weights), mode="r"), set[int]()
    folder = saving_lib.DiskIOStore(str(assets), mode="r") if assets else None
    try:
        for layer, group in places:
            saving_lib._load_state(layer, store, folder, group, visited_saveables=visited)
    finally:
        store.close()


def name_operation(output: keras.KerasTensor, name: str) -> None:
    """Rename the function of `keras.ops` that gave a symbolic tensor."""
    if not isinstance(operation := output._keras_history.operation, keras.Layer):
        operation.name = name


def takes_training(layer: Any) -> bool:
    """Whether a layer's `call` has a `training` argument."""
    return getattr(layer, "_call_has_training_arg", False)


def draw_dropout_masks(layer: keras.layers.RNN, step: Tensor, state: Any) -> None:
    """Have an ordinary Keras cell draw the masks that it keeps for a whole sequence."""
    layer._maybe_config_dropout_masks(layer.cell, step, state)


def forget_dropout_masks(layer: keras.layers.RNN) -> None:
    """Undo `draw_dropout_masks`."""
    layer._maybe_reset_dropout_masks(layer.cell)


def declared_inputs(model: keras.Model) -> list[Any]:
    """The nested symbolic inputs of a Sequential or functional model in a list, or else an empty list."""
    functional = getattr(model, "_functional", None) or model
    return [functional._inputs_struct] if hasattr(functional, "_inputs_struct") else []


def input_name(tensor: keras.KerasTensor) -> str:
    """The name of the layer that made a symbolic tensor, which unlike the tensor's own is kept by saving."""
    return tensor._keras_history.operation.name


def policy_change(policy: keras.DTypePolicy) -> dict[str, Any]:
    """The attribute that gives a built layer another dtype policy."""
    return {"_dtype_policy": policy}


def lookup_change(look_up: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """The attributes with which a lookup layer finds its indices by this function, from int64 keys."""
    return {"_lookup_dense": look_up, "_key_dtype": "int64"}


def mask_index(layer: Any) -> Any:
    """What a lookup layer makes of its mask token."""
    return layer._mask_value


def idf_weights(layer: keras.layers.TextVectorization) -> Tensor:
    return sublayers(layer)[0].idf_weights_const


def is_keras_code(function: Callable[..., Any]) -> bool:
    return function.__module__.startswith("keras.src.")


def compute_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, weight: Any, training: bool) -> Tensor:
    """`model.compute_loss`, whether or not an override of it takes `training`."""
    return model._compute_loss(x, y, y_pred, weight, training)


def compiled_losses(model: keras.Model) -> list[tuple[Any, keras.losses.Loss, float]]:
    """Each loss, once they are built: the path to its output, the loss, and its weight."""
    flat = getattr(model._compile_loss, "_flat_losses", None) or []
    return [(path, loss, 1.0 if weight is None else weight) for path, loss, weight, _ in flat]


def loss_means(model: keras.Model) -> list[keras.Metric]:
    """If there are several losses, the metric that logs each."""
    return list(getattr(model._compile_loss, "metrics", ()))


def has_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None


def loss_change(model: keras.Model, replace: Callable[[int, Any], Any]) -> dict[str, Any]:
    """The attribute that has a model call `replace(index, loss)` for each loss, and log none of them."""
    if not compiled_losses(model):
        return {}
    losses = shallow_copy(model._compile_loss)
    flat = [
        entry._replace(loss=replace(index, entry.loss)) for index, entry in enumerate(losses._flat_losses)
    ]
    vars(losses).update(_flat_losses=flat, _metrics=[None] * len(flat))
    return {"_compile_loss": losses}


def yields_batches(x: Any) -> bool:
    """Whether `fit` would take this for a source of batches, such as a dataset or a generator."""
    tests = (data_adapters.is_tf_dataset, data_adapters.is_torch_dataloader, data_adapters.is_grain_dataset)
    return isinstance(x, keras.utils.PyDataset | types.GeneratorType) or any(test(x) for test in tests)


def data_adapter(x: Any, shuffle: bool) -> DataAdapter:
    return data_adapters.get_data_adapter(x, shuffle=shuffle)


def py_dataset_adapter(dataset: keras.utils.PyDataset, class_weight: Any) -> DataAdapter:
    """How Keras's loops would read a dataset in order, were it no adapter itself."""
    return data_adapters.PyDatasetAdapter(dataset, class_weight)


def loop_overrides() -> dict[str, Any]:
    """What keeps `fit` and `evaluate` from reading a batch to build with, and from replacing the logs."""
    return {"_maybe_symbolic_build": lambda **_: None, "_get_metrics_result_or_logs": lambda logs: logs}


def restored_epoch(model: keras.Model) -> int:
    """The epoch at which `BackupAndRestore` has told the model to go on."""
    return model._initial_epoch or 0


class Loop(NamedTuple):
    """A running `fit`, `evaluate` or `predict`, and how it reads one dataset."""

    model: keras.Model
    batch_size: int | None
    shuffle: bool
    class_weight: Any = None
    has_targets: bool = False


def running_loop(dataset: Any) -> Loop | None:
    """The innermost of Keras's loops on this thread's stack, if it was given the dataset."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_keras = frame.f_globals.get("__name__", "").startswith("keras.src.")
        if is_keras and frame.f_code.co_name in ("fit", "evaluate", "predict"):
            given = frame.f_locals
            if given.get("x") is dataset:
                has_targets = any(given.get(name) is not None for name in ("y", "sample_weight"))
                options = bool(given.get("shuffle")), given.get("class_weight"), has_targets
                return Loop(given["self"], given["batch_size"], *options)
            if given.get("val_x") is dataset:
                return Loop(
                    given["self"], given["validation_batch_size"] or given["batch_size"], shuffle=False
                )
            return None
    return None
