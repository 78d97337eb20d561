"""The exporters."""

import os
from collections.abc import Mapping, Sequence

import keras

from keras_gated.common.types import Example
from keras_gated.export import pipeline, saved_model
from keras_gated.export.layout import TableLayout
from keras_gated.export.onnx import file as onnx_file
from keras_gated.export.onnx import raft as onnx_raft
from keras_gated.export.options import Names, Options
from keras_gated.export.report import Report
from keras_gated.export.thresholds import Threshold
from keras_gated.raft import RAFT
from keras_gated.tables.dataset import TableDataset


def export_onnx(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    streaming: bool | None = None,
    example: Example | None = None,
    features: Names = None,
    classes: Names = None,
    allow_missing: bool = False,
    weights: str = "float32",
    lengths: bool = False,
    any_length: bool = False,
    threshold: Threshold | Mapping[str, Threshold] | None = None,
    table: TableDataset | None = None,
    quantiles: Sequence[float] | None = None,
    sample_rate: int | None = None,
) -> Report:
    """Write a model as one ONNX file with a free batch axis, after checking it against Keras.

    Args:
        model: A built model, with our recurrent layers or stock ones; or a RAFT.
        path: The file to write. It may hold an earlier export, and is left as it was if this one fails.
        streaming: Make the recurrent states inputs and outputs. The default is to do so for stateful models.
        example: A typical batch, or `tf.TensorSpec`s. Needed only where the inputs' types cannot be
            read from the model, or random values are not valid inputs.
        features: The names of the values on the input's last axis, in order, or a dict of such lists by
            input. Files and DataFrames are then matched by name. The default is the columns of the
            DataFrames that `Trainer` trained the model on.
        classes: The names of the classes on the output's last axis, or a dict of such lists by output. A
            single score takes two names, the negative class first.
        allow_missing: Let NaN and empty cells reach a model that fills them in, as the check must show.
        weights: "float16" halves the file and "int8" quarters it. With "int8", `serving` also multiplies in
            integers.
        lengths: Give the graph an optional input `NAME_lengths` for each input that may be padded, for use
            outside `serving`. onnxruntime then warns of its default.
        any_length: Free a length that the model declares. By default it is kept, unless the export streams
            or a mask makes shorter records equal to padded ones.
        threshold: The score above which a class is a label, or a dict of them by output. With several
            scores, every class above it is one, and "argmax" takes the best alone. The default follows from
            what the output is: a sigmoid, a softmax or a logit.
        table: The dataset that the model was trained on. Its layout is stored, so that `predict_table` and
            `gated-serving predict` read such a table with no options, and name their results.
        quantiles: With `table`, those on the output's last axis, such as `[0.1, 0.5, 0.9]`.
        sample_rate: That of the audio that the model was trained on, in Hz. A file of another is refused.
    """
    if table is None and quantiles is not None:
        raise ValueError("`quantiles` name the columns of a table's results. Give `table` too.")
    if table is not None and features is not None:
        raise ValueError("`table` names the features. Leave `features` out.")
    layout = None if table is None else TableLayout(table, model, quantiles)
    if layout:
        allow_missing = allow_missing or layout.takes_gaps
        example = layout.example() if example is None else example
    options = Options(
        streaming=streaming,
        example=example,
        features=features,
        classes=classes,
        allow_missing=allow_missing,
        weights=weights,
        lengths=lengths,
        any_length=any_length,
        threshold=threshold,
        layout=layout,
        sample_rate=sample_rate,
    )
    if isinstance(model, RAFT):
        return pipeline.export_flow(model, path, onnx_raft.FORMAT, options)
    return pipeline.export_sequences(model, path, onnx_file.FORMAT, options)


def export_saved_model(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    streaming: bool | None = None,
    example: Example | None = None,
    any_length: bool = False,
) -> Report:
    """Write a SavedModel that loads with TensorFlow alone, after checking it against Keras.

    The loaded object and its `serve` take and return what the model does. A streaming export's take
    `(inputs, states)` and return `(outputs, states)`, and `initial_state(batch_size)` gives the first
    states. If the model has look-ahead, give its last chunk to `flush`. The signature "serving_default"
    takes and returns flat tensors by name.

    Args:
        model, streaming, example, any_length: See `export_onnx`.
        path: The folder to write. It may hold an earlier SavedModel, but nothing else.
    """
    options = Options(streaming=streaming, example=example, any_length=any_length)
    if isinstance(model, RAFT):
        return pipeline.export_flow(model, path, saved_model.FLOW_FORMAT, options)
    return pipeline.export_sequences(model, path, saved_model.FORMAT, options)


def export_litert(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    streaming: bool | None = None,
    example: Example | None = None,
    weights: str = "float32",
    any_length: bool = False,
) -> Report:
    """Write a LiteRT (.tflite) file of built-in operators, after checking it in the interpreter.

    Its signature "serving_default" takes and returns tensors by the names in the report. A streaming
    export takes each state, zeros at first, and returns `next_NAME`. A file has no loop, and so runs in
    TFLite Micro, if the model has a fixed length and `unroll=True`, or streams and declares a length of 1.

    Args:
        model, path, streaming, example, any_length: See `export_onnx`.
        weights: "float16" halves the file and "int8" quarters it. The arithmetic stays in float32.
    """
    if isinstance(model, RAFT):
        raise ValueError("RAFT needs operators that LiteRT lacks. Use `export_onnx` or `export_saved_model`.")
    try:
        from keras_gated.export import litert
    except ModuleNotFoundError as error:
        raise ImportError(
            "`export_litert` needs the package ai-edge-litert. Install keras-gated with its `litert` extra."
        ) from error
    options = Options(streaming=streaming, example=example, weights=weights, any_length=any_length)
    return pipeline.export_sequences(model, path, litert.FORMAT, options)
