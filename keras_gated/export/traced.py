"""A sequence model as one function of named tensors, and its `Signature`."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_gated import feature_names, private, probes
from keras_gated.export import text, time_axes
from keras_gated.export.inference import for_inference, inferring
from keras_gated.export.lowering import ExportedCall, Lowering
from keras_gated.export.options import Options, with_names
from keras_gated.export.rehearsal import Rehearsal
from keras_gated.padding.carry import Carry
from keras_gated.padding.delays import longest_delay
from keras_gated.padding.dry_run import dry_run
from keras_gated.padding.labels import Clock
from keras_gated.padding.padded import RECURRENT, describe
from keras_gated.padding.stand_ins import original, routed, standing_in
from keras_gated.tensors import dimensions
from keras_gated.weights import stock
from serving.signature import TEXT, Signature, State, Tensor


class Traced:
    """A model, analysed for export.

    Attributes:
        inputs: The model's own inputs, flat and named, with the batch axis and `time_axes.free` free.
        specs: Those of the graph, which for ONNX has ids in place of text.
        states: The carried states of a streaming export, and last its `flush`, if it has one.
        min_steps, strides: For each of `specs` that has steps, the fewest that Keras can run it on, and how
            many make one step inside the model.
        signature: For `serving`. Its `lengths` inputs exist only if `call` is given them.
        routes: How each recurrent layer runs.
        tapped: If it is a dict, `call` returns the layers' results too, and notes here each one's layer and
            which of its calls it is from.
    """

    def __init__(self, model: keras.Model, options: Options, target: Any, rnn_operator: bool = True) -> None:
        self.model, self.options, self.streaming = model, options, _is_streaming(model, options.streaming)
        self.input_structure = structure = probes.input_specs(model, options.example)
        self.lowering = Lowering(target, structure, rnn_operator=rnn_operator, has_lengths=options.lengths)
        self.inputs = keras.tree.flatten(structure)
        keys = [str(path[-1]) if path else "" for path, _ in keras.tree.flatten_with_path(structure)]
        keyed = isinstance(structure, dict)
        self._taken: set[str] = set()
        self.tapped: dict[str, tuple[Any, int]] | None = None
        names = [key if keyed else spec.name or "" for key, spec in zip(keys, self.inputs, strict=True)]
        names = self._unique(names, "input")
        self._make_twins()
        declared, taken = self.inputs, set(self._taken)
        signature = self._analyse(names, whole=[False] * len(names))
        whole = [tensor.is_whole for tensor in signature.inputs]
        if any(itertools.compress(self.time_axes.declared, whole)) and not options.any_length:
            # Streaming frees only the lengths of the inputs that come in chunks.
            self.inputs, self._taken, self.lowering.text = declared, taken, None
            signature = self._analyse(names, whole)
        self.signature = with_names(signature, options, feature_names.recall(model))

    def _analyse(self, names: Sequence[str], whole: Sequence[bool]) -> Signature:
        """`whole` has the inputs that are already known not to be streamed."""
        self.time_axes = self._find_time_axes(whole)
        self.timed = self.time_axes.free
        self._sources = list(range(len(names)))
        named = [
            tf.TensorSpec(spec.shape, spec.dtype, name) for spec, name in zip(self.inputs, names, strict=True)
        ]
        self.specs = self.inputs = [
            time_axes.with_free_length(spec) if timed else spec
            for spec, timed in zip(named, self.timed, strict=True)
        ]
        if self.lowering.target == "SavedModel":
            return self._describe()
        encoded, signature = self._encode_text(), self._describe()
        return dataclasses.replace(signature, inputs=encoded.signature_inputs(names, signature.inputs))

    def _encode_text(self) -> text.TextInputs:
        if self.lowering.target == "LiteRT" and any(spec.dtype == tf.string for spec in self.inputs):
            raise ValueError(
                "LiteRT's built-in operators cannot clean, split or look up text. Export the part of the "
                "model that takes token ids, or use `export_onnx`."
            )
        found = text.find_ids(self.model, self._nested(self.inputs))
        self.lowering.text = encoded = text.TextInputs(self.inputs, found)
        specs, timed = [], []
        for source, ids in encoded.feeds:
            spec = self.inputs[source]
            if ids:
                spec = tf.TensorSpec([None, *ids.shape], tf.int64, self._unique([f"{spec.name}_ids"], "")[0])
            specs.append(spec)
            timed.append(ids.shape == (None,) if ids and ids.is_split else self.timed[source])
        self.specs, self.timed = specs, timed
        # The ids of one list of words have the same steps, and those of two splits of a text need not.
        sources = [None if ids and ids.is_split else source for source, ids in encoded.feeds]
        self._sources = [index if s is None else sources.index(s) for index, s in enumerate(sources)]
        return encoded

    def _unique(self, names: Sequence[str], default: str) -> list[str]:
        """Names that no other input or output has. Keras's automatic ones become `default`."""
        unique = []
        for index, name in enumerate(names):
            if not name or re.fullmatch(r"keras_tensor(_\d+)?", name):
                name = default if len(names) == 1 else f"{default}_{index}"
            while name in self._taken:
                name = f"{name}_{index}"
            self._taken.add(name)
            unique.append(name)
        return unique

    def _make_twins(self) -> None:
        def build(layer: Any, call: Any, *args: Any, **kwargs: Any) -> Any:
            if (
                isinstance(layer, RECURRENT)
                and stock.has_twin(layer)
                and id(original(layer)) not in self.lowering.twins
            ):
                with tf.init_scope(), keras.name_scope("twin"):
                    self.lowering.twins[id(original(layer))] = twin = stock.twin(layer)
                    twin.build(tuple((args[0] if args else kwargs["sequences"]).shape))
                    twin.set_weights(layer.get_weights())
            return call(*args, **kwargs)

        def trace(*inputs: tf.Tensor) -> None:
            with standing_in(self.model, for_inference, routed(build)) as model:
                model(self._nested(inputs))

        if any(isinstance(k, RECURRENT) and stock.has_twin(k) for k in private.all_layers(self.model)):
            tf.function(trace, autograph=False).get_concrete_function(*self.inputs)

    def keras_call(self, *inputs: tf.Tensor) -> Any:
        """The model as Keras runs it, but for its random numbers."""
        with self.lowering.noise.replacing():
            return inferring(self.model)(self._nested(inputs))

    def _new_call(self, carry: Carry | None = None) -> ExportedCall:
        return ExportedCall(self.model, carry, self.lowering)

    def _nested(self, flat: Sequence[Any]) -> Any:
        return keras.tree.pack_sequence_as(self.input_structure, flat)

    def _find_time_axes(self, whole: Sequence[bool]) -> time_axes.TimeAxes:
        """Also settle whether a LiteRT file is unrolled, as TFLite Micro needs."""
        loops = [k for k in private.all_layers(self.model) if isinstance(k, keras.layers.RNN)]
        may_unroll = self.lowering.target == "LiteRT" and not self.options.any_length
        is_unrolled = may_unroll and not self.streaming and any(layer.unroll for layer in loops)
        # A subclassed model knows only the length of its first call.
        has_example = self.options.example is not None and self.options.layout is None
        is_declared = bool(private.declared_inputs(self.model)) or has_example
        free = False if is_unrolled else None
        if self.streaming or self.options.any_length or not (is_declared or is_unrolled):
            free = True
        found = time_axes.find(
            self.inputs, self._new_call, self.keras_call, [None if w else free for w in whole]
        )
        if self.options.any_length and not any(found.free):
            raise ValueError(
                "With any_length=True the model must run on other lengths than it declares, and it does "
                "not. A layer such as `Flatten` or `Reshape` ties it to one. Leave the option out."
            )
        self.lowering.unroll = is_unrolled or (
            may_unroll and self.streaming and set(found.declared) - {0} == {1}
        )
        return found

    def _rehearse(self, whole: Sequence[bool]) -> Rehearsal:
        made = [Clock(None, own) if timed else None for timed, own in zip(self.timed, whole, strict=True)]
        clocks = [made[source] for source in self._sources]

        def new_call() -> ExportedCall:
            return self._new_call(Carry(None, tf.constant(0)) if self.streaming else None)

        return Rehearsal(*dry_run(new_call, self.specs, clocks), clocks)

    def _describe(self) -> Signature:
        rehearsal = self._rehearse([False] * len(self.timed))
        if self.streaming and any(whole := rehearsal.whole_inputs()):
            rehearsal = self._rehearse(whole)
        call, inputs, outputs, clocks = rehearsal
        carry = call.carry
        if carry is not None and (cause := call.looks_ahead or call.unsafe * carry.is_delayed):
            raise ValueError(f"The model cannot stream, because {cause}. Export it with streaming=False.")
        if carry is not None and not any(self.timed):
            has_text = any(spec.dtype == tf.string for spec in self.specs)
            remedy = " A SavedModel takes each text whole; `export_onnx` streams its words." * has_text
            raise ValueError(f"The model cannot stream, because none of its inputs has a time axis.{remedy}")
        self.routes = tuple(call.routes)
        self.output_structure = keras.tree.map_structure(lambda _: 0, outputs)
        roots = list(dict.fromkeys(clock.root for clock in clocks if clock))
        padded = not call.unsafe
        flat = keras.tree.flatten(outputs)
        if isinstance(outputs, dict):
            form, names = (
                "dict",
                ["_".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(outputs)],
            )
        else:
            form = "list" if keras.tree.is_nested(outputs) else "array"
            names = list(getattr(self.model, "output_names", None) or [""] * len(flat))
            names = [""] * len(flat) if form == "array" or len(names) != len(flat) else names
        self._output_names = self._unique(names, "output")

        def record(name: str, tensor: tf.Tensor, **extra: Any) -> Tensor:
            if tensor.shape.rank is None:
                raise ValueError(
                    f"The rank of output '{name}' is not known. Give it a shape with `tf.ensure_shape`."
                )
            clock = call.clock_of(tensor)
            number = roots.index(clock.source) if clock else None
            label = call.labels[tensor]
            if (
                self.streaming
                and not (clock or label.is_summary)
                and (label.unsafe or label.axes)
                and tensor.shape[1:2].as_list() == [None]
            ):
                number = 0  # the check of the export tries this guess
            if clock and clock.resizes:
                counts = self._unique([f"{name}_counts"], "")[0] if clock.is_delayed else None
                extra |= {"resizes": clock.resizes, "counts": counts}
                extra |= {"delay": longest_delay(clock)} if counts else {}
            return Tensor(
                name,
                TEXT if tensor.dtype == tf.string else tensor.dtype.name,
                tuple(tensor.shape[1:]),
                number,
                **extra,
            )

        own, self.min_steps = [], [call.min_steps(clock) if clock else 1 for clock in clocks]
        self.strides = [call.stride(clock) if clock else 1 for clock in clocks]
        for spec, tensor, clock, least in zip(self.specs, inputs, clocks, self.min_steps, strict=True):
            name = spec.name
            facts: dict[str, Any] = {"vocabulary": call.vocabularies.get(tensor.ref())}
            if clock:
                facts |= {"lengths": self._unique([f"{name}_lengths"], "")[0] if padded else None}
                is_chunked = self.streaming and not clock.is_whole
                facts |= {
                    "is_whole": clock.is_whole,
                    ("min_total" if is_chunked else "min_steps"): least if least > 1 else 0,
                }
            own.append(record(name, tensor, **facts))
        flush = self._unique(["flush"], "")[0] if carry and carry.is_delayed else None
        states = []
        for state in carry.carried if carry else ():
            name, output = self._unique([state.name, f"next_{state.name}"], "")
            states.append(
                State(
                    name,
                    output,
                    state.value.dtype.name,
                    tuple(state.value.shape[1:]),
                    state.is_flag,
                )
            )
        self.states = [tf.TensorSpec([None, *s.shape], s.dtype, s.name) for s in states]
        self.states += [tf.TensorSpec([None], tf.int32, flush)] if flush else []
        return Signature(
            inputs=tuple(own),
            outputs=tuple(map(record, self._output_names, flat, strict=True)),
            batching="padded" if padded else "equal",
            reason=call.unsafe,
            states=tuple(states),
            output_form=form,  # type: ignore[arg-type]
            routes=tuple(map(str, self.routes)),
            flush=flush,
            is_random=self.lowering.noise.is_drawn,
            heads=_attention_heads(self.model),
            is_reversed=_reverses_steps(self.model),
            context=tuple(itertools.starmap(record, call.context.items())),
        )

    def call(
        self, inputs: Sequence[tf.Tensor], states: Sequence[tf.Tensor], lengths: Sequence[tf.Tensor] = ()
    ) -> dict[str, tf.Tensor]:
        """The exported function. `lengths` is empty, or has a tensor for each input that takes one."""
        counts = iter(lengths)
        clocks: list[Clock | None] = []
        for x, tensor in zip(inputs, self.signature.feeds, strict=True):
            count = next(counts, None) if tensor.lengths else None
            if count is not None:  # the default is one large number for all rows
                batch, steps = dimensions(x)[:2]
                count = tf.minimum(count, tf.fill([batch], steps))
            clocks.append(None if tensor.clock is None else Clock(count, tensor.is_whole))
        signature, carry = self.signature, None
        if self.streaming:
            carry = Carry(states, states[-1] if signature.flush else tf.constant(0))
        call = self._new_call(carry)
        outputs = keras.tree.flatten(call(list(inputs), clocks, training=False))
        results = dict(zip(self._output_names, outputs, strict=True))
        for tensor, y in zip(signature.outputs, outputs, strict=True):
            if tensor.counts and (clock := call.clock_of(y)):
                results[tensor.name] = y[:, : tf.reduce_max(clock.lengths)]
                results[tensor.counts] = tf.identity(clock.lengths)
        if self.tapped is not None:
            results |= _layer_results(call, self.tapped)
        return results | dict(
            zip((s.output for s in signature.states), carry.values if carry else [], strict=True)
        )


def _layer_results(call: ExportedCall, tapped: dict[str, tuple[Any, int]]) -> dict[str, tf.Tensor]:
    results, counts = dict[str, tf.Tensor](), collections.Counter[int]()
    for stand_in, result in call.results:
        layer, y = original(stand_in), keras.tree.flatten(result)[0]
        if tf.is_symbolic_tensor(y) and y.dtype.is_floating:
            results[name := f"layer_result_{len(results)}"] = tf.identity(y)
            tapped[name] = layer, counts[id(layer)]
        counts[id(layer)] += 1
    return results


def is_stateful(model: keras.Model) -> bool:
    return any(isinstance(layer, RECURRENT) and layer.stateful for layer in private.all_layers(model))


def _attention_heads(model: keras.Model) -> int:
    """Additive attention holds a vector for each pair of steps, so its width counts as its heads."""
    heads = [0]
    for layer in private.all_layers(model):
        if isinstance(layer, keras.layers.MultiHeadAttention):
            heads.append(layer.num_heads)
        elif isinstance(layer, keras.layers.GroupQueryAttention):
            heads.append(layer.num_query_heads)
        elif isinstance(layer, keras.layers.Attention):
            scale = getattr(layer, "scale", None)
            heads.append(scale.shape[0] if scale is not None and len(scale.shape) else 1)
    return max(heads)


def _is_streaming(model: keras.Model, streaming: bool | None) -> bool:
    """Resolve the `streaming` argument. A stateful model must not lose its state in silence."""
    stateful = [k for k in private.all_layers(model) if isinstance(k, RECURRENT) and k.stateful]
    if stateful and streaming is False:
        raise ValueError(
            f"With streaming=False, the stateful {describe(stateful[0])} would forget its state after each "
            "call. Leave `streaming` out: `Predictor.predict` still starts each sequence afresh."
        )
    return bool(stateful or streaming)


def _reverses_steps(model: keras.Model) -> bool:
    """`Bidirectional` turns its backward layer's steps round again."""
    layers = list(private.all_layers(model))
    turned = {id(k.backward_layer) for k in layers if isinstance(k, keras.layers.Bidirectional)}
    recurrent = (k for k in layers if isinstance(k, keras.layers.RNN) and id(k) not in turned)
    return any(layer.go_backwards and layer.return_sequences for layer in recurrent)
