"""One node of ONNX's RNN, GRU or LSTM on the kernel, against onnxruntime's own operator."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import serving
from gated_kernel.runtime import program
from tests.generated.harness import Case, pick

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# Each activation's number of constants, alpha and then beta.
BOUNDED = {"Tanh": 0, "Sigmoid": 0, "Softsign": 0, "HardSigmoid": 2, "ScaledTanh": 2}
ACTIVATIONS = BOUNDED | {
    "Relu": 0,
    "Softplus": 0,
    "LeakyRelu": 1,
    "Elu": 1,
    "ThresholdedRelu": 1,
    "Affine": 2,
}
WIDTHS = [1, 2, 3, 5, 8, 15, 16, 17, 31, 32, 33, 48, 64, 65, 97, 128, 200, 300, 520]
ROWS = [1, 1, 2, 3, 5, 6, 7, 12, 13, 25, 49, 64, 130, 200, 400]
TOLERANCE, INTEGER_TOLERANCE = 2e-5, 2e-4


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class OperatorCase(Case):
    """
    Attributes:
        attributes: The node's, without its size.
        optional: Which of the inputs "B", "lengths", "h", "c" and "P" it has.
        outputs: Which of "Y", "Y_h" and "Y_c" the graph gives.
        weights: They are "constant"; "int8" with a scale for each "row" or "column", or "dequantized" with a
            zero point; or "fed" as inputs.
        values: The inputs are "normal", "zeros" or "large", or "unscaled", with features of many magnitudes.
    """

    operator: str = "RNN"
    units: int = 1
    features: int = 1
    rows: int = 1
    steps: int = 1
    attributes: dict = dataclasses.field(default_factory=dict)
    optional: list = dataclasses.field(default_factory=list)
    outputs: list = dataclasses.field(default_factory=lambda: ["Y"])
    weights: str = "constant"
    values: str = "normal"
    opset: int = 17

    @classmethod
    def draw(cls, random):
        operator = pick(random, *GATES)
        optional = ["B", "lengths", "h"] + ["c", "P"] * (operator == "LSTM")
        outputs = ["Y", "Y_h"] + ["Y_c"] * (operator == "LSTM")
        case = cls(
            seed=int(random.integers(10**6)),
            operator=operator,
            units=pick(random, *WIDTHS),
            features=pick(random, *WIDTHS),
            attributes=_draw_attributes(random, operator),
            optional=[name for name in optional if random.random() < 0.55],
            outputs=[name for name in outputs if random.random() < 0.6] or [pick(random, *outputs)],
            weights=pick(
                random, *["constant"] * 6, "int8 row", "int8 row", "int8 column", "dequantized", "fed"
            ),
            opset=pick(random, 11, 13, 14, 17, 22),
        )
        # Among many values, rounding would put some on the other side of this activation's jump.
        has_jump = "ThresholdedRelu" in case.attributes.get("activations", [])
        case = case.but(units=min(case.units, 5)) if has_jump else case
        for _ in range(3):
            rows, steps = pick(random, *ROWS), int(2 ** random.uniform(0, 8))
            while rows * steps * case.units * (case.units + case.features) > 2e8 or (
                has_jump and rows * steps > 30
            ):
                rows, steps = (rows + 1) // 2, (steps + 1) // 2
            values = pick(random, "normal", "normal", "normal", "zeros", "large", "unscaled")
            if "Softplus" in case.attributes.get("activations", []):  # onnxruntime's overflows
                values = "normal"
            yield case.but(rows=rows, steps=steps, values=values)

    @property
    def stays(self):
        """Whether the manual says that such a node stays on onnxruntime's operator."""
        names = self.attributes.get("activations", [])
        needed = [sum(ACTIVATIONS[name] > index for name in names) for index in (0, 1)]
        given = [len(self.attributes.get(f"activation_{name}", [])) for name in ("alpha", "beta")]
        return self.weights == "fed" or needed != given or (self.operator == "RNN" and any(needed))

    def check(self):
        model, feeds = self.model_and_feeds()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        oracle = onnxruntime.InferenceSession(model.SerializeToString(), options)
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder) / "model.onnx")
            session = serving.open_session(path, threads=self.threads or None)
        expected, before = oracle.run(None, feeds), program.calls()
        found = session.run(None, feeds)
        assert (program.calls() == before) == self.stays, "The node ran elsewhere than the manual says."
        # A state may overflow behind outputs that are bounded, and the oracle's Softplus does above 88.
        hidden = []
        if "activations" in self.attributes:
            every = self.but(outputs=["Y", "Y_c"] if self.operator == "LSTM" else ["Y"]).model_and_feeds()[0]
            hidden = onnxruntime.InferenceSession(every.SerializeToString(), options).run(None, feeds)
        if not all(np.abs(y).max() < 1e6 for y in (*expected, *hidden)):
            return "diverged"
        # Near a kink or in a chaotic run, rounding alone moves the oracle as far.
        others = [oracle.run(None, _nudged(feeds, seed)) for seed in range(3)]
        tolerance = INTEGER_TOLERANCE if "int8" in self.weights else TOLERANCE
        outcome = "equal"
        for index, (name, got, want) in enumerate(zip(self.outputs, found, expected, strict=True)):
            limit = tolerance * max(np.abs(want).max(), 1) + 4 * max(
                np.abs(y[index] - want).max() for y in others
            )
            if "int8" in self.weights and self.values != "unscaled" and np.abs(got - want).max() > limit:
                # An unstable unit amplifies the rounding of its inputs to 16 bits, in the oracle too.
                step = np.abs(feeds["X"]).max(-1, keepdims=True).clip(1e-30) / 32767
                rounded = oracle.run(None, feeds | {"X": np.rint(feeds["X"] / step) * step})[index]
                limit, outcome = (
                    limit + np.abs(rounded - want).max(),
                    "equal but for amplified 16-bit rounding",
                )
            np.testing.assert_allclose(got, want, rtol=0, atol=limit, err_msg=name, strict=True)
        if self.stays:
            return "stayed on onnxruntime's operator"
        self._check_row_alone(session, feeds, found)
        return outcome

    def _check_row_alone(self, session, feeds, together):
        """To the bit, whatever else is in the batch."""
        row = [self.seed % self.rows]
        alone = session.run(None, {name: x.take(row, min(x.ndim - 1, 1)) for name, x in feeds.items()})
        for name, got, want in zip(self.outputs, alone, together, strict=True):
            np.testing.assert_array_equal(got, want.take(row, -2), err_msg=f"{name} of a row alone")

    def model_and_feeds(self):
        random = np.random.default_rng(self.seed)
        count = 2 if self.attributes.get("direction") == "bidirectional" else 1
        width = GATES[self.operator] * self.units

        def normal(*shape, scale=0.5):
            return (scale * random.normal(size=shape)).astype("float32")

        x = normal(self.steps, self.rows, self.features, scale={"zeros": 0, "large": 100}.get(self.values, 1))
        weights = {
            "W": normal(count, width, self.features, scale=0.7 / self.features**0.5),
            "R": normal(count, width, self.units, scale=0.5 / self.units**0.5),
            "B": normal(count, 2 * width),
            "P": normal(count, 3 * self.units),
        }
        if self.values == "unscaled":
            magnitudes = 10 ** random.uniform(-2, 5, self.features).astype("float32")
            x, weights["W"] = x * magnitudes, weights["W"] / magnitudes ** pick(random, 0.5, 1)
        feeds = {"X": x, "lengths": random.integers(0, self.steps + 2, self.rows).clip(0, self.steps)}
        feeds |= {name: normal(count, self.rows, self.units) for name in "hc"}
        feeds["lengths"] = feeds["lengths"].astype("int32")
        names = ["X", "W", "R", *(n if n in self.optional else "" for n in ("B", "lengths", "h", "c", "P"))]
        nodes, constants = [], {}
        for name in filter(names.__contains__, weights):
            if self.weights == "fed":
                feeds[name] = weights[name]
            elif self.weights == "constant" or name in "BP":
                constants[name] = weights[name]
            else:
                nodes += _rounded(name, weights[name], self.weights, constants)
        feeds = {name: x for name, x in feeds.items() if name in names}
        outputs = [name if name in self.outputs else "" for name in ("Y", "Y_h", "Y_c")]
        is_lstm = self.operator == "LSTM"
        nodes.append(
            helper.make_node(
                self.operator,
                names[: 8 if is_lstm else 6],
                outputs[: 3 if is_lstm else 2],
                hidden_size=self.units,
                **self.attributes,
            )
        )
        graph = helper.make_graph(
            nodes,
            "case",
            [_declared(name, x) for name, x in feeds.items()],
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in self.outputs],
            [numpy_helper.from_array(values, name) for name, values in constants.items()],
        )
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8
        ), feeds


def _nudged(feeds, seed):
    """The inputs and the initial states, each value off by about two millionths."""
    random = np.random.default_rng(seed)
    moved = {name: feeds[name] for name in "Xhc" if name in feeds}
    return feeds | {name: np.float32(x * random.normal(1, 2e-6, x.shape)) for name, x in moved.items()}


def _declared(name, values):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(values.dtype), [None] * values.ndim
    )


def _rounded(name, values, form, constants):
    """The nodes that make a weight of integers, which join the constants."""
    axes = {"int8 row": 2, "int8 column": (0, 1), "dequantized": None}[form]
    scales = np.abs(values).max(axes, keepdims=axes is not None) / 120
    constants |= {
        f"{name}q": np.rint(values / scales).astype("int8"),
        f"{name}s": np.asarray(scales, "float32"),
    }
    if form == "dequantized":
        constants[f"{name}z"] = np.array(3, "int8")
        return [helper.make_node("DequantizeLinear", [f"{name}q", f"{name}s", f"{name}z"], [name])]
    return [
        helper.make_node("Cast", [f"{name}q"], [f"{name}f"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", [f"{name}f", f"{name}s"], [name]),
    ]


def _draw_attributes(random, operator):
    direction = pick(random, "forward", "reverse", "bidirectional")
    # A gate that is not bounded makes most runs diverge.
    each = {"RNN": [ACTIVATIONS], "GRU": [BOUNDED, ACTIVATIONS], "LSTM": [BOUNDED, ACTIVATIONS, ACTIVATIONS]}
    names = [pick(random, *known) for known in each[operator] * (1 + (direction == "bidirectional"))]
    attributes = {"direction": direction}
    if random.random() < 0.4:
        attributes["activations"] = names
        for index, name in enumerate(("activation_alpha", "activation_beta")):
            values = [round(random.uniform(0.1, 0.6), 2) for own in names if ACTIVATIONS[own] > index]
            if values and random.random() < 0.9:
                attributes[name] = values
    if random.random() < 0.3:
        attributes["clip"] = pick(random, 0.4, 1.5, 30.0)
    if operator != "RNN" and random.random() < 0.5:
        attributes["linear_before_reset" if operator == "GRU" else "input_forget"] = 1
    return attributes
