"""Pins each private Keras or TensorFlow name, so that an upgrade that changes one fails here first."""

import ast
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_gated.analysis.stand_ins import standing_in
from keras_gated.compat import layer_calls, op_creation, private, private_tf, transforms


def owners():
    """Each private attribute that the package reads or replaces, and an object that must have it."""
    lookup = keras.layers.IntegerLookup(vocabulary=[7], mask_token=0)
    model = keras.Sequential([keras.Input((None, 2)), layer := keras.layers.GRU(1)])
    model.compile("sgd", "mse", metrics=["mae"])
    model.fit(x := np.ones((1, 1, 2)), x[:, 0, :1], verbose=0)
    graph = private_tf.FuncGraph("pinned")
    with graph.as_default():
        op = tf.constant(1).op
    by_owner = [
        (layer, "_flatten_layers _losses _call_has_training_arg _dtype_policy _called _build_shapes_dict"),
        (layer, "_maybe_config_dropout_masks _maybe_reset_dropout_masks _loss_ids _call_signature"),
        (layer, "_inbound_nodes _outbound_nodes _auto_config _tracke _self_"),
        (lookup, "_lookup_dense _key_dtype _mask_value"),
        (model, "_functional _compute_loss _compile_loss _compile_metrics _compile_config _initial_epoch"),
        (model, "_maybe_symbolic_build _get_metrics_result_or_logs _compiled_trainable_state"),
        (model._functional, "_inputs_struct _nodes"),
        (model._compile_loss, "_flat_losses _metrics"),
        (model.outputs[0], "_keras_history"),
        (keras.activations.softmax(tf.ones((1, 2))), "_keras_logits"),
        (keras.layers.Attention(), "_apply_scores"),
        (keras.layers.MultiHeadAttention(1, 1), "_masked_softmax _attention_axes"),
        (private.saving_lib, "_load_state"),
        (graph, "_create_op_internal"),
        (op, "_gradient_function"),
        (tf.function(lambda: 1).get_concrete_function(), "_call_flat"),
    ]
    return {name: owner for owner, names in by_owner for name in names.split()}


def test_every_private_attribute_in_the_source_is_pinned():
    pinned, used = owners(), set()
    for module in (private, private_tf, op_creation):
        for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
            used |= {getattr(node, field, None) for field in ("attr", "value", "arg")}
    ours = {"_replace", "_scratch"}
    names = {name for name in used if isinstance(name, str) and re.fullmatch(r"_[a-z][a-z_]+", name)}
    assert names - ours == pinned.keys()
    for name, owner in pinned.items():
        is_prefix = name in private._BOOKKEEPING
        assert any(have.startswith(name) for have in dir(owner)) if is_prefix else hasattr(owner, name), name


def test_the_loop_still_asks_for_what_the_trainer_overrides():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    calls = []
    vars(model).update(
        _maybe_symbolic_build=lambda **_: calls.append("build"),
        _get_metrics_result_or_logs=lambda logs: logs | {"seen": 1.0},
        _initial_epoch=2,
    )
    assert private.restored_epoch(model) == 2 and private.loop_overrides().keys() < vars(model).keys()
    history = model.fit(np.ones((1, 2)), np.ones(1), epochs=3, verbose=0)
    assert calls and history.epoch == [2] and history.history["seen"] == [1.0]


def test_data_adapters():
    batches = ((np.ones((1, 2)),) for _ in range(3))
    assert private.yields_batches(batches) and private.yields_batches(tf.data.Dataset.range(1))
    adapter = private.data_adapter(batches, shuffle=False)
    assert isinstance(adapter, private.DataAdapter) and len(list(adapter.get_tf_dataset())) == 3


def test_added_losses_and_keras_s_own_code():
    layer, one = keras.layers.Identity(), tf.constant(1.0)
    for scope in (contextlib.nullcontext(), keras.StatelessScope(collect_losses=True)):
        with scope, private.diverting_losses(layer) as diverted:
            layer.add_loss(one)
        assert diverted == [one] and not layer.losses
    assert private.is_keras_code(keras.activations.relu) and not private.is_keras_code(owners)


def test_idf_weights():
    layer = keras.layers.TextVectorization(output_mode="tf_idf", vocabulary=["a"], idf_weights=[3.0])
    assert private.idf_weights(layer).numpy()[-1] == 3


def test_private_names_of_the_serving_libraries():
    from onnxruntime.capi import onnxruntime_pybind11_state as errors
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

    assert all(
        issubclass(getattr(errors, name), Exception)
        for name in ("Fail", "InvalidArgument", "RuntimeException")
    )
    hooks = ("data_received", "on_message_begin", "on_headers_complete", "on_message_complete")
    assert all(callable(getattr(HttpToolsProtocol, name)) for name in hooks)
    assert {"loop", "cycle", "pipeline", "transport", "client"} <= set(
        HttpToolsProtocol.__init__.__code__.co_names
    )


def test_the_frameworks_are_capped_at_the_minor_versions_that_are_tested():
    root = Path(__file__).parents[1]
    for name in ("tensorflow", "keras", "tf2onnx", "llvmlite"):
        major, minor = re.search(
            rf"^{name}==(\d+)\.(\d+)", (root / "constraints.txt").read_text(), re.M
        ).groups()
        assert re.search(
            rf'"{name}>=[\d.]+,<{major}\.{int(minor) + 1}"', (root / "pyproject.toml").read_text()
        )


def test_tapes():
    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        assert not private_tf.is_watched([x])
        tape.watch(x)
        assert private_tf.is_watched([x])
        with private_tf.unrecorded():
            with private_tf.inner_tape([x]) as inner:
                z = 3 * x
            y = 2 * x
    assert tape.gradient(y, x) is None and inner.gradient(z, x) == 3


def test_tangents():
    x = tf.constant(1.0)
    with tf.autodiff.ForwardAccumulator(x, x):
        assert private_tf.has_tangents([2 * x]) and not private_tf.has_tangents([tf.constant(2.0)])


def test_gradients_of_one_s_own():
    def doubled(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            with private_tf.unrecorded():
                (y,) = private_tf.run_operation("Identity", [x], [tf.float32])
            private_tf.record_on_tapes([y], [x], lambda d: [2 * d])
        private_tf.set_gradient(y.op, lambda op, d: 3 * d)
        return tape.gradient(y, x), tf.gradients(y, x)[0]

    assert tf.function(doubled)(tf.constant(1.0)) == (2, 3)


def test_operations_are_intercepted_in_this_thread_alone():
    def halved(kind, inputs, attributes, create):
        return create([inputs[0] / 2] if kind == "Square" else inputs)

    def square(x):
        with tf.GradientTape() as tape, op_creation.intercepting(halved), ThreadPoolExecutor(1) as pool:
            tape.watch(x)
            graph, y = tf.compat.v1.get_default_graph(), tf.square(x)
            other = pool.submit(graph.create_op, "Square", [x], [x.dtype]).result()
        assert private_tf.constant_value(tf.range(2)[::-1]).tolist() == [1, 0]
        return y, tape.gradient(y, x), other.outputs[0], tf.square(x)

    assert tf.function(square, autograph=False)(tf.constant(6.0)) == (9, 3, 36, 36)


def test_contexts():
    assert tf.function(private_tf.inside_xla, jit_compile=True)()
    assert not private_tf.inside_xla() and not tf.function(private_tf.inside_xla)()

    def is_same_in_a_branch(go):
        graph = private_tf.function_graph()
        return tf.cond(go, lambda: private_tf.function_graph() is graph, lambda: False)

    assert private_tf.function_graph() is None and tf.function(is_same_in_a_branch)(tf.constant(True))
    with tf.device("CPU"):
        assert private_tf.requested_device() == "CPU"
    assert private_tf.requested_device() is None


def test_variables_and_attributes():
    layer = keras.layers.Dense(1)
    with private.untracked():
        layer.extra = keras.Variable(1.0)
    assert not layer.variables and isinstance(private.read(layer.extra), tf.Tensor)
    layer(np.ones((1, 1)))
    assert {"units", "extra"} <= (
        own := vars(layer).keys() - private.layer_attributes()
    ) and "built" not in own


def test_fused_functions():
    assert not private.has_cudnn() or tf.config.list_logical_devices("GPU")
    with pytest.raises(NotImplementedError):
        private.fused_lstm(*[None] * 7, activation=None, recurrent_activation=None)


def test_masks_and_logits():
    assert private.get_keras_mask(keras.layers.Masking()(np.eye(2)[None, :, :1])).numpy().tolist() == [
        [True, False]
    ]
    probabilities, places = keras.activations.softmax(tf.constant([[0.0, 0.0], [0.0, 50.0]])), [[1]]
    chosen = private_tf.with_logits_of(probabilities, tf.gather_nd(probabilities, places), places)
    assert keras.losses.sparse_categorical_crossentropy(tf.constant([0]), chosen) == 50


def test_types():
    with private.AutocastScope("float16"):
        assert keras.Variable([1.0]).value.dtype == tf.float16
    layer = keras.layers.Dense(1, dtype="mixed_float16")
    layer.build((None, 1))
    with standing_in(layer, lambda _: private.policy_change(keras.DTypePolicy("float32"))) as stand_in:
        assert stand_in.compute_dtype == "float32"
    assert layer.compute_dtype == "float16"


def test_model_structure_losses_and_metrics():
    dense = keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((2,), name="x"), keras.Sequential([dense])])
    assert dense in private.all_layers(model) and private.declared_inputs(model)[0].name == "x"
    assert private.input_name(private.declared_inputs(model)[0]) == "x"
    assert private.declared_inputs(keras.Model()) == []
    assert private.takes_training(model) and not private.takes_training(keras.layers.ReLU())
    model.compile(loss="mse", metrics=["mae"])
    y = tf.ones((1, 1))
    private_tf.build_metrics(model, y, y)
    assert private.compute_loss(model, None, y, 3 * y, None, True) == 4 and model.metrics[1].variables


def test_lookups():
    layer = keras.layers.IntegerLookup(vocabulary=[7, 8], mask_token=0)
    assert private.mask_index(layer) == 0 and layer([8]).numpy().tolist() == [3]
    with standing_in(layer, lambda _: private.lookup_change(lambda x: x + 1)) as stand_in:
        assert stand_in(tf.constant([1, 2], tf.int64)).numpy().tolist() == [2, 3]


def test_dropout_masks():
    layer = keras.layers.RNN(keras.layers.GRUCell(2, dropout=0.5))
    assert isinstance(layer.cell, private.DropoutRNNCell)
    private.draw_dropout_masks(layer, tf.ones((1, 64)), [tf.ones((1, 2))])
    assert layer.cell.get_dropout_mask(tf.ones((1, 3))).shape == (1, 64)
    private.forget_dropout_masks(layer)
    assert layer.cell.get_dropout_mask(tf.ones((1, 3))).shape == (1, 3)


def test_a_direct_call():
    traced = tf.function(lambda x, n: {"y": x * tf.cast(n, x.dtype)}).get_concrete_function(
        tf.TensorSpec([None]), tf.TensorSpec((), tf.int32)
    )
    assert private_tf.direct_call(traced)([np.ones(2, "float32"), np.int32(3)])["y"].numpy().tolist() == [
        3,
        3,
    ]


def test_a_dataset_that_is_an_adapter_is_asked_for_its_batches_inside_the_running_loop():
    loops = []

    class Both(keras.utils.PyDataset, private.DataAdapter):
        num_batches = 1

        def __getitem__(self, index):
            return np.ones((1, 2)), np.zeros(1, int)

        def get_tf_dataset(self):
            loops.append(private.running_loop(self))
            return private.py_dataset_adapter(self, None).get_tf_dataset()

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(both := Both(), batch_size=3, class_weight={0: 2}, validation_data=both, verbose=0)
    assert loops[0] == private.Loop(model, 3, True, {0: 2}) and loops[1].model is model


def test_keras_looks_up_its_transforms_at_each_call(monkeypatch):
    monkeypatch.setattr(private.backend_math(), "stft", lambda *_, **__: "forward")
    monkeypatch.setattr(private.backend_math(), "istft", lambda *_, **__: "inverse")
    assert (keras.ops.stft(x := tf.ones(4), 2, 1, 2), keras.ops.istft((x, x), 2, 1, 2)) == (
        "forward",
        "inverse",
    )


@pytest.mark.parametrize(
    ("module", "owner", "name", "use"),
    [
        (
            layer_calls,
            layer_calls._PATCH,
            "applied",
            lambda: layer_calls.replacing_layers(lambda layer: layer),
        ),
        (
            transforms,
            transforms._PATCHES[1],
            "applied",
            lambda: transforms.redirecting_transforms(None, None),
        ),
        (op_creation, op_creation, "_intercepting", op_creation.intercepting),
    ],
)
def test_a_patch_that_no_longer_fires_stops_its_first_use(monkeypatch, module, owner, name, use):
    module._check_once.cache_clear()
    with monkeypatch.context() as patching:
        patching.setattr(owner, name, lambda *_: contextlib.nullcontext())
        with pytest.raises(RuntimeError, match="has no effect on Keras"):
            use()
    use()
