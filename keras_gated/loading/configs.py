"""Brings the configurations of layers up to date, so that they keep their old meaning."""

import re
from typing import Any

import keras

from keras_gated.cells.activations import keras_2_hard_sigmoid
from keras_gated.layers.time_distributed import TimeDistributed
from keras_gated.loading import masks
from keras_gated.loading.einsum_dense import EinsumDense
from keras_gated.loading.releases import Release
from keras_gated.weights.stock import TWINS

_OURS = {stock.__name__: ours for stock, ours in TWINS.items()} | {"TimeDistributed": TimeDistributed}
_CUDNN = {"CuDNNLSTM": ("LSTM", {}), "CuDNNGRU": ("GRU", {"reset_after": True})}
_RENAMED = {
    "LeakyReLU": {"alpha": "negative_slope"},
    "ThresholdedReLU": {"theta": "threshold"},
    "TextVectorization": {"vocab": "vocabulary"},
}
# What Keras 3 works out for itself, or has only in training.
_UNNEEDED = """batch_input_shape input_length query_shape key_shape value_shape has_input_vocabulary
    renorm_clipping renorm_momentum virtual_batch_size fused causal robust_masking
    softmax_robust_masking""".split()  # noqa: SIM905
_UNUSED_BY = {  # options that Keras 2 stored for these layers, but did not use
    "(Separable|Depthwise)Conv.D": ("groups", "kernel_regularizer", "kernel_constraint"),
    "DepthwiseConv.D": ("filters",),
    "Conv.DTranspose": ("groups",),
    "SpatialDropout.D": ("noise_shape", "trainable"),
}
# What Keras 3 lacks, and so must be off.
_GONE = ("time_major", "num_constants", "reverse_state_order")
# The layers of Keras 2 whose results are known to be the same today, once their options and masks are.
_KNOWN = re.compile(
    r"""Dense | EinsumDense | Embedding | Masking | Identity | Activation | ActivityRegularization
    | (Leaky|P|Thresholded)?ReLU | ELU | Softmax | (Alpha|Gaussian)?Dropout | GaussianNoise | SpatialDropout.D
    | (CuDNN)?(LSTM|GRU) | SimpleRNN | RNN | Bidirectional | ConvLSTM.D | TimeDistributed
    | (Separable|Depthwise)?Conv.D(Transpose)? | (Global)?(Max|Average)Pooling.D
    | (Cropping|ZeroPadding|UpSampling).D | Flatten | Reshape | Permute | RepeatVector
    | Add | Subtract | Multiply | Average | Maximum | Minimum | Concatenate | Dot
    | (Additive|MultiHead)?Attention | (Batch|Layer|Group|Unit)?Normalization | Rescaling | Resizing
    | TextVectorization | (String|Integer)Lookup | CategoryEncoding | Discretization | Hashing
    | Random(Flip|Rotation|Translation|Zoom|Contrast|Brightness)""",
    re.VERBOSE,
)


def require_known(entry: dict[str, Any], release: Release) -> None:
    """Refuse a layer of Keras 2 whose namesake in Keras 3 may compute something else."""
    kind, config = entry["class_name"], entry["config"]
    if not release.is_before(3, 0) or is_custom(entry):
        return
    if kind == "TimeDistributed":
        require_known(config["layer"], release)
    is_resampled = config.get("interpolation", "nearest") != "nearest" and not release.is_in_tensorflow
    if hasattr(keras.layers, kind) and (is_resampled or not _KNOWN.fullmatch(kind)):
        raise ValueError(
            f"its layer {config.get('name')!r} ({kind}) may not compute in Keras 3 what it did in Keras 2. "
            f"Cut the model before it with `outputs=`, or give a class for {kind!r} in `custom_objects`."
        )


def is_custom(entry: dict[str, Any]) -> bool:
    """Whether the user has given a class for an entry."""
    return keras.saving.get_registered_object(entry.get("registered_name") or entry["class_name"]) is not None


def updated(config: Any, release: Release) -> Any:
    """Any part of a file's configuration, as today's Keras must be given it."""
    if isinstance(config, list):
        return [updated(part, release) for part in config]
    if not isinstance(config, dict):
        return config
    if config.get("class_name") in ("__tuple__", "TensorShape") and "items" in config:
        return updated(config["items"], release)
    parts = {key: updated(value, release) for key, value in config.items()}
    is_stock = str(parts.get("module") or "keras").partition(".")[0] in ("keras", "tf_keras")
    if not (isinstance(parts.get("class_name"), str) and isinstance(parts.get("config"), dict)):
        return parts
    kind, options = parts["class_name"], parts["config"]
    if isinstance(options.get("name"), str):
        options = options | {"name": legal_name(options["name"])}
    if not is_stock:
        return parts | {"config": options}
    if "module" not in parts or release.is_before(3, 0):  # it is named by its class alone
        parts = {"registered_name": kind} if is_custom({"class_name": kind}) else {}
        if not parts and release.is_before(3, 0):
            kind, options = _from_keras_2(kind, options)
        homes = (keras.layers, keras.regularizers, keras.constraints, keras.initializers)
        home = next((home.__name__.removeprefix("keras.") for home in homes if hasattr(home, kind)), "")
        parts |= {"module": f"keras.{home}" if home and not parts else "keras" if "Policy" in kind else None}
    elif "initializers" in parts["module"]:  # some have been renamed
        kind = kind.removesuffix("Initializer")
        parts |= {"module": "keras.initializers", "registered_name": None}
    if release.is_before(*masks.MASKS_LOST) and kind in _OURS and "layers" in str(parts["module"]):
        name = keras.saving.get_registered_name(_OURS[kind])
        parts |= {"module": _OURS[kind].__module__, "registered_name": name}
        if hasattr(_OURS[kind], "reset_states"):
            options = options | masks.recurrent_options(kind, release)
    if release.is_before(3, 0) and kind == "EinsumDense" and None in options["output_shape"]:
        name = keras.saving.get_registered_name(EinsumDense)
        parts |= {"module": EinsumDense.__module__, "registered_name": name}
    return parts | {"class_name": kind, "config": options}


def legal_name(name: str) -> str:
    """Keras 3 allows no slash in a name."""
    return name.replace("/", "_")


def _from_keras_2(kind: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The initializers are dropped, as their names have changed and the weights are known."""
    for option in _GONE:
        if options.get(option):
            raise ValueError(
                f"its layer {options.get('name')!r} has {option}={options[option]}, which Keras 3 lacks."
            )
    if options.get("output_mode") in ("tf_idf", "tf-idf"):
        raise ValueError(
            f"its layer {options.get('name')!r} has output_mode='tf_idf', whose weights Keras 3 stores "
            f"otherwise. Rebuild the model, and give that layer its `vocabulary` and `idf_weights`."
        )
    if isinstance(options.get("vocabulary"), str):
        raise ValueError(
            f"its layer {options.get('name')!r} names the file {options['vocabulary']!r} in place of "
            f"holding its words. In Keras 2, give it the words as a list, or save a SavedModel."
        )
    names = _RENAMED.get(kind, {})
    unused = [key for kinds, keys in _UNUSED_BY.items() if re.fullmatch(kinds, kind) for key in keys]
    options = {
        names.get(key, key): value
        for key, value in options.items()
        if key not in (*_UNNEEDED, *_GONE, *unused) and not key.endswith("_initializer")
    }
    kind, defaults = _CUDNN.get(kind, ("ReLU" if kind == "ThresholdedReLU" else kind, {}))
    options = defaults | options
    if kind in ("GRU", "GRUCell"):
        options.setdefault("reset_after", False)
    if options.get("implementation") == 0:
        options["implementation"] = 1
    if kind == "BatchNormalization" and isinstance(options["axis"], list) and len(options["axis"]) == 1:
        (options["axis"],) = options["axis"]
    if isinstance(options.get("dtype"), dict):
        options["dtype"] = options["dtype"]["config"]["name"]
    for key in ("activation", "recurrent_activation"):
        if options.get(key) == "hard_sigmoid":
            options[key] = keras.activations.serialize(keras_2_hard_sigmoid)
    return kind, options
