"""Brings the configurations of layers up to date, so that they keep their old meaning."""

import re
from typing import Any, NamedTuple

import keras

from keras_gated.cells.activations import keras_2_hard_sigmoid
from keras_gated.layers.time_distributed import TimeDistributed
from keras_gated.weights.stock import TWINS

MASKS_LOST = (3, 16)  # from this release on, stock recurrent layers and TimeDistributed drop the mask

_OURS = {stock.__name__: ours for stock, ours in TWINS.items()} | {"TimeDistributed": TimeDistributed}
_CUDNN = {"CuDNNLSTM": ("LSTM", {}), "CuDNNGRU": ("GRU", {"reset_after": True})}
_RENAMED = {
    "LeakyReLU": {"alpha": "negative_slope"},
    "ThresholdedReLU": {"theta": "threshold"},
    "TextVectorization": {"vocab": "vocabulary"},
}
# What Keras 3 works out for itself, or has only in training.
_UNNEEDED = """batch_input_shape input_length query_shape key_shape value_shape has_input_vocabulary
    renorm_clipping renorm_momentum virtual_batch_size fused""".split()  # noqa: SIM905
# What it lacks, and so must be off.
_GONE = ("time_major", "num_constants", "causal", "reverse_state_order")


class Release(NamedTuple):
    """The Keras that saved a file."""

    number: tuple[int, ...]
    is_in_tensorflow: bool

    @classmethod
    def of(cls, version: str) -> "Release":
        number = tuple(map(int, re.findall(r"\d+", version)[:3]))
        if number < (2, 0):
            raise ValueError(f"it is from Keras {version}. Open it in Keras 2.0 to 2.2, and save it again.")
        return cls(number, "tf" in version or number >= (2, 4))


def refuse_code(config: Any) -> None:
    """Raise ValueError if a configuration holds compiled Python, or would load another program."""
    if isinstance(config, dict) and isinstance(own := config.get("config"), dict):
        function, kind = own.get("function"), config.get("class_name")
        is_code = own.get("function_type") == "lambda" or "__lambda__" in str(function)[:200]
        if (kind == "Lambda" and is_code) or kind in ("TorchModuleWrapper", "TFSMLayer"):
            raise ValueError(
                f"its layer {own.get('name')!r} ({kind}) is stored as code, which is never run. Build the "
                "model in Python, with that function written out, and call its `load_weights`."
            )
    for part in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        refuse_code(part)


def updated(config: Any, release: Release) -> Any:
    """Any part of a file's configuration, as today's Keras must be given it."""
    if isinstance(config, list):
        return [updated(part, release) for part in config]
    if not isinstance(config, dict):
        return config
    if config.get("class_name") == "__tuple__" and "items" in config:
        return updated(config["items"], release)
    parts = {key: updated(value, release) for key, value in config.items()}
    is_stock = str(parts.get("module") or "keras").partition(".")[0] in ("keras", "tf_keras")
    if not (is_stock and isinstance(parts.get("class_name"), str) and isinstance(parts.get("config"), dict)):
        return parts
    kind, own = parts["class_name"], parts["config"]
    if "module" not in parts or release.number < (3, 0):  # it is named by its class alone
        parts = {"registered_name": kind} if _is_registered(kind) else {}
        kind, own = (kind, own) if parts or release.number >= (3, 0) else _from_keras_2(kind, own, release)
        homes = (keras.layers, keras.regularizers, keras.constraints, keras.initializers)
        home = next((home.__name__.removeprefix("keras.") for home in homes if hasattr(home, kind)), "")
        parts |= {"module": f"keras.{home}" if home and not parts else "keras" if "Policy" in kind else None}
    elif "initializers" in parts["module"]:  # some have been renamed
        kind = kind.removesuffix("Initializer")
        parts |= {"module": "keras.initializers", "registered_name": None}
    if release.number < MASKS_LOST and kind in _OURS and "layers" in str(parts["module"]):
        name = keras.saving.get_registered_name(_OURS[kind])
        parts |= {"module": _OURS[kind].__module__, "registered_name": name}
        if hasattr(_OURS[kind], "reset_states") and release.number >= (3, 0):
            own = own | {"stock_masking": "with_state"}
    return parts | {"class_name": kind, "config": own}


def _is_registered(name: str) -> bool:
    return keras.saving.get_registered_object(name) is not None


def _from_keras_2(kind: str, own: dict[str, Any], release: Release) -> tuple[str, dict[str, Any]]:
    """The initializers are dropped, as their names have changed and the weights are known."""
    for option in _GONE:
        if own.get(option):
            raise ValueError(
                f"its layer {own.get('name')!r} has {option}={own[option]}, which Keras 3 lacks."
            )
    names = _RENAMED.get(kind, {})
    own = {
        names.get(key, key): value
        for key, value in own.items()
        if key not in (*_UNNEEDED, *_GONE) and not key.endswith("_initializer")
    }
    kind, defaults = _CUDNN.get(kind, ("ReLU" if kind == "ThresholdedReLU" else kind, {}))
    own = defaults | own
    if kind in ("GRU", "GRUCell"):
        own.setdefault("reset_after", False)
    if own.get("implementation") == 0:
        own["implementation"] = 1
    if kind == "BatchNormalization" and isinstance(own["axis"], list) and len(own["axis"]) == 1:
        (own["axis"],) = own["axis"]
    if kind == "Bidirectional" and not (release.is_in_tensorflow and release.number >= (2, 2, 4)):
        own["repeat_at_mask"] = True
    if kind in ("SimpleRNN", "LSTM", "GRU") and release.number < (2, 2, 5) and not release.is_in_tensorflow:
        own["repeat_at_mask"] = True
    if isinstance(own.get("dtype"), dict):
        own["dtype"] = own["dtype"]["config"]["name"]
    for key in ("activation", "recurrent_activation"):
        if own.get(key) == "hard_sigmoid":
            own[key] = keras.activations.serialize(keras_2_hard_sigmoid)
    return kind, own
