"""Connects the layers of a Sequential or functional model, from a configuration that Keras cannot read."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
from keras import layers, ops

from keras_gated.layers import time_distributed
from keras_gated.loading.configs import Release, refuse_code, updated

MODELS = ("Sequential", "Model", "Functional")
_MERGES = {"sum": layers.Add, "mul": layers.Multiply, "ave": layers.Average, "max": layers.Maximum}
# TensorFlow's functions that Keras 2 made layers of, where `keras.ops` has another name for them.
_FUNCTIONS = {
    "concat": "concatenate",
    "truediv": "divide",
    "pow": "power",
    "identity": "copy",
    **{f"reduce_{name}": name for name in ("sum", "mean", "max", "min", "prod", "any", "all")},
}
_SAME_NAME = """abs add cast exp expand_dims log matmul maximum minimum multiply negative not_equal relu
    reshape sigmoid softmax sqrt square squeeze stack subtract tanh transpose""".split()  # noqa: SIM905
_ARGUMENTS = {"y": "x2", "b": "x2", "perm": "axes", "shape": "newshape"}


class Part(NamedTuple):
    """A layer, and its entry in the file."""

    layer: Any
    entry: dict[str, Any]


class Builder:
    """Builds the models of one file.

    Attributes:
        parts: For each model, by its id, its layers in the file's order.
    """

    def __init__(self, release: Release) -> None:
        self.release = release
        self.parts: dict[int, list[Part]] = {}

    def model(self, entry: dict[str, Any]) -> keras.Model:
        """A file's own model, built."""
        refuse_code(entry)
        if entry["class_name"] not in MODELS:
            raise ValueError(
                f"it holds a subclassed model, {entry['class_name']}, whose layers only its code knows. "
                "Build it in Python, and call its `load_weights`."
            )
        model = self._nested(entry)
        if not model.built:
            raise ValueError("it does not say what shape its input has. Save it after its first call.")
        return model

    def _nested(self, entry: dict[str, Any]) -> keras.Model:
        config = entry["config"] if isinstance(entry["config"], dict) else {"layers": entry["config"]}
        parts = [Part(self._layer(own), own) for own in config["layers"]]
        if entry["class_name"] == "Sequential":
            first = parts[0].entry["config"]
            shape = config.get("build_input_shape") or (entry.get("build_config") or {}).get("input_shape")
            inner = [part.layer for part in parts if part.entry["class_name"] != "InputLayer"]
            if isinstance(first, dict) and {"batch_input_shape", "batch_shape"} & first.keys():
                is_text = parts[0].entry["class_name"] == "TextVectorization"
                inner.insert(0, _input(first | {"dtype": "string"} if is_text else first, parts[0].layer))
            elif shape:
                inner.insert(0, keras.Input(batch_shape=updated(shape, self.release)))
            model = keras.Sequential(inner, name=config.get("name"))
        else:
            model = _Wiring(parts, self.release).model(config)
        self.parts[id(model)] = parts
        return model

    def _layer(self, entry: dict[str, Any]) -> Any:
        kind, config = entry["class_name"], entry["config"]
        if kind in MODELS:
            return self._nested(entry)
        if kind == "InputLayer":
            return None
        if kind in ("TFOpLambda", "SlicingOpLambda"):
            return _function(config["function"].rpartition(".")[2], config["name"])
        if self.release.number >= (3, 0) and "trainable" not in config:  # one of `keras.ops`
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", kind).lower()
            options = {key: value for key, value in config.items() if key not in ("name", "dtype")}
            return (
                functools.partial(getattr(ops, name), **options) if name == "any" else _function(name, kind)
            )
        if kind == "Merge" and config["mode"] == "concat":
            return layers.Concatenate(config["concat_axis"], name=config["name"])
        if kind == "Merge" and config["mode"] in _MERGES:
            return _MERGES[config["mode"]](name=config["name"])
        if kind == "TimeDistributed" and config["layer"]["class_name"] in MODELS:
            return time_distributed.TimeDistributed(self._nested(config["layer"]), name=config["name"])
        own = {
            key: entry[key] for key in ("class_name", "config", "module", "registered_name") if key in entry
        }
        return keras.saving.deserialize_keras_object(updated(own, self.release), safe_mode=True)


def _input(config: dict[str, Any], owner: Any = None) -> Any:
    """Keras 2 gave a Sequential model's input to its first layer, the `owner`."""
    shape, dtype = config.get("batch_input_shape", config.get("batch_shape")), config.get("dtype")
    name = config["name"] if owner is None else f"{config['name']}_input"
    shape = shape["items"] if isinstance(shape, dict) else shape
    return keras.Input(batch_shape=shape, dtype=dtype if isinstance(dtype, str) else None, name=name)


def _function(name: str, layer: str) -> Any:
    def index(x: Any, slice_spec: Any) -> Any:
        items = slice_spec if isinstance(slice_spec, list) else [slice_spec]
        return x[tuple(map(_subscript, items))]

    def call(*args: Any, name: Any = None, **kwargs: Any) -> Any:
        return function(*args, **{_ARGUMENTS.get(key, key): value for key, value in kwargs.items()})

    if name == "getitem":
        return index
    if name not in (*_FUNCTIONS, *_SAME_NAME):
        raise ValueError(
            f"its layer {layer!r} calls the function {name!r}, which has no known match in Keras 3. Build "
            "the model in Python, and call its `load_weights`."
        )
    function = getattr(ops, _FUNCTIONS.get(name, name))
    return call


def _subscript(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    return ... if "class_name" in item else slice(item.get("start"), item.get("stop"), item.get("step"))


class _Wiring:
    """Calls each layer once its inputs exist. A tensor is [layer's name, which call, which output]."""

    def __init__(self, parts: list[Part], release: Release) -> None:
        self._parts, self._release = {part.entry["name"]: part for part in parts}, release
        self._results: dict[str, list[Any]] = {name: [] for name in self._parts}

    def model(self, config: dict[str, Any]) -> keras.Model:
        # A nested model may count its own construction as its first call.
        self._first: dict[str, int] = {}
        for name, call, _ in self._references(
            [config["output_layers"], *(p.entry["inbound_nodes"] for p in self._parts.values())]
        ):
            self._first[name] = min(call, self._first.get(name, call))
        waiting = {name: list(part.entry["inbound_nodes"]) for name, part in self._parts.items()}
        for name, part in self._parts.items():
            self._results[name] += [[_input(part.entry["config"])]] if part.layer is None else []
        while any(waiting.values()):
            ready = [name for name, calls in waiting.items() if calls and self._is_ready(calls[0])]
            if not ready:
                raise ValueError("it is damaged: some of its layers have no inputs.")
            for name in ready:
                self._results[name].append(
                    keras.tree.flatten(self._call(self._parts[name].layer, waiting[name].pop(0)))
                )
        inputs, outputs = (self._resolved(config[key]) for key in ("input_layers", "output_layers"))
        return keras.Model(_single(inputs), _single(outputs), name=config.get("name"))

    def _call(self, layer: Any, node: Any) -> Any:
        if isinstance(node, dict) and "args" in node:  # Keras 3
            return layer(*self._resolved(node["args"]), **self._resolved(node["kwargs"]))
        leaves = [node] if _is_leaf(node) else list(node.values() if isinstance(node, dict) else node)
        options = self._resolved(leaves[0][3]) if len(leaves[0]) > 3 and _is_leaf(leaves[0]) else {}
        x = _single(self._resolved(node))
        if isinstance(layer, layers.RNN | layers.Bidirectional) and isinstance(x, list):
            x, options = x[0], options | {"initial_state": x[1:]}
        return layer(x, **options)

    def _reference(self, value: Any) -> list[Any] | None:
        if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
            value = updated(value["config"]["keras_history"], self._release)
        return value[:3] if _is_leaf(value) and value[0] in self._parts else None

    def _references(self, value: Any) -> Iterator[list[Any]]:
        if reference := self._reference(value):
            yield reference
            value = value[3:] if isinstance(value, list) else None
        for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from self._references(part)

    def _is_ready(self, node: Any) -> bool:
        return all(
            call - self._first[name] < len(self._results[name]) for name, call, _ in self._references(node)
        )

    def _resolved(self, value: Any) -> Any:
        if reference := self._reference(value):
            name, call, index = reference
            return self._results[name][call - self._first.get(name, call)][index]
        if _is_leaf(value) and value[0] == "_CONSTANT_VALUE":
            return value[2]
        if isinstance(value, dict):
            own = {key: self._resolved(part) for key, part in value.items()}
            return (
                own.get("items", own.get("config", {}).get("value"))
                if own.get("class_name") == "__tuple__"
                else own
            )
        return list(map(self._resolved, value)) if isinstance(value, list) else value


def _is_leaf(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) in (3, 4)
        and isinstance(value[0], str)
        and type(value[1]) is int
    )


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
