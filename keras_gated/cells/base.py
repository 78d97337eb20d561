"""`Cell`: weights, arguments and state, shared by every family."""

import types
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from keras_gated.cells import noise as noises
from keras_gated.cells import settings
from keras_gated.cells.binding import Binding, Recur
from keras_gated.cells.config import arguments_of, restore
from keras_gated.cells.linear import Geometry
from keras_gated.cells.recurrence import Recurrence
from keras_gated.common import arguments
from keras_gated.common.tensors import Tensor, Tensors, dimensions
from keras_gated.common.types import Activation, Constraint, Initializer, Nested, Regularizer, Shape
from keras_gated.compat import private


class Cell(keras.layers.Layer, private.DropoutRNNCell):
    """The base of every cell. A subclass names its `gates` and `states` and writes `step`:

        states = step(W x + b, states, recur), where recur(h) = U h

    Args:
        units: The width of each gate and state.
        activation: For `step` to use as `self.activation`.
        use_bias: Whether there is a bias b.
        kernel_initializer, recurrent_initializer, bias_initializer: For W, U and b.
        kernel_regularizer, recurrent_regularizer, bias_regularizer: For W, U and b.
        kernel_constraint, recurrent_constraint, bias_constraint: For W, U and b.
        dropout, recurrent_dropout: The share of x and of h dropped in training, once for a whole sequence.
        seed: For all random masks.
        layer_norm: Normalize the input's and the state's contributions separately, each with a learned
            gain, before adding the bias (Ba et al. 2016). Gates that share a call of `recur` are
            normalized together; a convolutional cell normalizes over channels at each position.
        zoneout: The chance that a unit keeps its last value at a step in training; inference takes the
            expected value (Krueger et al. 2017). One rate, or one for each state.
        drop_connect: The share of `recurrent_kernel` dropped in training, with one draw for the whole
            call (the weight drop of Merity et al. 2018).
        learn_initial_state: Start from a trained vector for each state instead of zeros.

    Shapes:
        input: (batch, features).
        states: Each (batch, units). The first is the output.
        weights: With G gates, `kernel` (features, G * units), `recurrent_kernel` (units, G * units) and
            `bias` (G * units,), followed by those of the options.

    Example:
        >>> class LeakyCell(kg.Cell):
        ...     gates = ("n",)
        ...
        ...     def step(self, x, state, recur):
        ...         return {"h": 0.9 * state[0] + 0.1 * self.activation(x[0] + recur(state[0])[0])}
        >>> tuple(kg.RNN(LeakyCell(8))(keras.ops.ones((2, 7, 3))).shape)
        (2, 8)
    """

    gates: ClassVar[tuple[str, ...]] = ()
    states: ClassVar[tuple[str, ...]] = ("h",)

    def __init__(
        self,
        units: int,
        *,
        activation: Activation = "tanh",
        use_bias: bool = True,
        kernel_initializer: Initializer = "glorot_uniform",
        recurrent_initializer: Initializer = "orthogonal",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer = None,
        recurrent_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        kernel_constraint: Constraint = None,
        recurrent_constraint: Constraint = None,
        bias_constraint: Constraint = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        layer_norm: bool = False,
        zoneout: float | Sequence[float] = 0.0,
        drop_connect: float = 0.0,
        learn_initial_state: bool = False,
        **kwargs: Any,
    ) -> None:
        implementation = arguments.choice("implementation", kwargs.pop("implementation", 2), (0, 1, 2))
        super().__init__(**kwargs)
        if not self.gates:
            raise TypeError(f'{type(self).__name__} must name its gates, as in `gates = ("f", "n")`.')
        self.units = arguments.count("units", units)
        self.activation: Any = activation
        self.use_bias = use_bias
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.recurrent_initializer = keras.initializers.get(recurrent_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.recurrent_regularizer = keras.regularizers.get(recurrent_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.recurrent_constraint = keras.constraints.get(recurrent_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)
        self.dropout = dropout
        self.recurrent_dropout = recurrent_dropout
        self._implementation = implementation
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.layer_norm = arguments.flag("layer_norm", layer_norm)
        self.zoneout = zoneout
        self.drop_connect = drop_connect
        self.learn_initial_state = arguments.flag("learn_initial_state", learn_initial_state)
        # Keras does not track what is in here.
        self._scratch = types.SimpleNamespace(binding=Binding(self), inputs=None, noise=None)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, settings.checked(self, name, value))

    @property
    def mask_each_gate(self) -> bool:
        """Whether dropout draws a mask for each gate, as stock Keras does in these cases."""
        return bool(self._implementation == 1 or self.recurrent_dropout or self.kernel_shape)

    def step(self, x: Tensors, state: Tensors, recur: Recur) -> dict[str, Tensor]:
        """The equations of one step, for any number of independent rows.

        Args:
            x: The input's contribution to each gate, with the bias.
            state: The last value of each of `states`.
            recur: `recur(h)` returns the contribution of `h` to each gate, and `recur(h, "z", "r")` to
                the named, adjacent ones. `recur.through(weight, h)` applies a kernel of the cell's own.

        Returns:
            Values by name: the new `states`, of which the first is the output, and any others for `trace`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `step(self, x, state, recur)`.")

    # Shapes. A convolutional cell overrides these.

    kernel_shape: tuple[int, ...] = ()
    geometry = Geometry()
    channels_first = False

    @property
    def state_widths(self) -> list[int]:
        """The number of channels in each state."""
        return [self.units] * len(self.states)

    @property
    def state_size(self) -> Any:
        return self.state_widths if len(self.states) > 1 else self.output_size

    @property
    def output_size(self) -> int:
        return self.state_widths[0]

    def state_shapes(self, input_shape: Shape) -> list[list[Any]]:
        """The shape of each state, given that of one step's input. Both have channels last."""
        sizes = zip(input_shape[1:-1], self.kernel_shape, strict=True)
        space = [self.geometry.output_size(axis, *pair) for axis, pair in enumerate(sizes)]
        return [[input_shape[0], *space, width] for width in self.state_widths]

    def inward(self, x: Any, lead: int = 1) -> Any:
        """Move the channels of a tensor or a shape last. They follow `lead` axes if they are first."""
        order = [*range(lead), *range(lead + 1, len(getattr(x, "shape", x))), lead]
        return self._permute(x, order)

    def outward(self, x: Any, lead: int = 1) -> Any:
        """Undo `inward`."""
        last = len(getattr(x, "shape", x)) - 1
        return self._permute(x, [*range(lead), last, *range(lead, last)])

    def _permute(self, x: Any, order: list[int]) -> Any:
        if ops.is_tensor(x):
            return ops.transpose(x, order) if self.channels_first else x
        return tuple(x[axis] for axis in order) if self.channels_first else tuple(x)

    # Weights.

    def build(self, input_shape: Sequence[int | None]) -> None:
        shape = self.inward(input_shape)
        if len(shape) != len(self.kernel_shape) + 2 or shape[-1] is None:
            raise ValueError(
                f"A step of '{self.name}' takes {len(self.kernel_shape) + 2} axes and a known number of "
                f"channels. Received a step of shape {tuple(input_shape)}."
            )
        self.input_shape_built = tuple(shape)
        self.add_weights(shape[-1])
        if self.learn_initial_state:
            self.initial_state = [
                self.add_weight(name=f"initial_{name}", shape=(width,), initializer="zeros")
                for name, width in zip(self.states, self.state_widths, strict=True)
            ]

    def add_weights(self, channels: int) -> None:
        """Create the weights of a step. A cell with more of them extends this."""
        width = len(self.gates) * self.units

        def weight(
            name: str, kind: str, shape: tuple[int, ...], initializer: Initializer = None
        ) -> keras.Variable:
            return self.add_weight(
                name=name,
                shape=shape,
                initializer=initializer or getattr(self, f"{kind}_initializer"),
                regularizer=getattr(self, f"{kind}_regularizer"),
                constraint=getattr(self, f"{kind}_constraint"),
            )

        self.kernel = weight("kernel", "kernel", (*self.kernel_shape, channels, width))
        self.recurrent_kernel = weight(
            "recurrent_kernel", "recurrent", (*self.kernel_shape, self.output_size, width)
        )
        bias_shape = (2, width) if self.has_recurrent_bias else (width,)
        self.bias = weight("bias", "bias", bias_shape, self.initial_bias) if self.use_bias else None
        if self.layer_norm:
            self.input_gain = self.add_weight(name="input_gain", shape=(width,), initializer="ones")
            self.recurrent_gain = self.add_weight(name="recurrent_gain", shape=(width,), initializer="ones")

    @property
    def has_recurrent_bias(self) -> bool:
        """Whether `bias` has a second row, for the state's product."""
        return False

    def initial_bias(self, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        """The bias's first value."""
        return self.bias_initializer(shape, dtype=dtype)

    # Running.

    @property
    def starts_at_zero(self) -> bool:
        """Whether the state before the first step is sure to be all zeros."""
        return not (self.learn_initial_state or self.overrides("get_initial_state"))

    def overrides(self, method: str) -> bool:
        """Whether this cell has its own version of one of `Cell`'s methods."""
        return getattr(type(self), method) is not getattr(Cell, method)

    def starting_state(self, input_shape: Shape, dtype: str) -> list[Tensor]:
        """The state before the first step, given the shape of one step's input. Channels are last."""
        if self.overrides("get_initial_state"):
            given = keras.tree.flatten(self.get_initial_state(batch_size=input_shape[0]))
            return [self.inward(ops.cast(ops.convert_to_tensor(s), dtype)) for s in given]
        return self._default_state(input_shape, dtype)

    def _default_state(self, input_shape: Sequence[Any], dtype: Any) -> list[Tensor]:
        zeros = [ops.zeros(shape, dtype) for shape in self.state_shapes(input_shape)]
        if not self.learn_initial_state:
            return zeros
        return [z + ops.cast(v.value, dtype) for z, v in zip(zeros, self.initial_state, strict=True)]

    def get_initial_state(self, batch_size: int | None = None) -> list[Tensor]:
        """The state before the first step, at the size that the cell was built for."""
        space = self.input_shape_built[1:] if self.kernel_shape else [None]
        if None in space[:-1]:
            raise ValueError(
                f"'{self.name}' was built for frames of any size, so its state has no fixed shape. Give the "
                "input a fixed height and width, or use `kg.RNN` without `stateful`."
            )
        return [self.outward(s) for s in self._default_state([batch_size, *space], self.compute_dtype)]

    def draw_noise(self, input_shape: Shape, state_shape: Shape, dtype: str) -> Any:
        """The dropout masks of one sequence."""
        return noises.draw(self, input_shape, state_shape, dtype)

    def recurrence(self, inputs: Tensor, state: Tensors, noise: Any, start: int = 0) -> Recurrence:
        """Bind the cell to a batch, in the state's type and with channels last.

        Args:
            inputs: One step or a sequence.
            state: The state before it.
            noise: The result of `draw_noise` in training, otherwise None.
            start: How many of the first input channels `inputs` leaves out.
        """
        return self._scratch.binding.recurrence(inputs, state, noise, start)

    def project_constant(self, constant: Tensor, training: bool = False) -> list[Tensor]:
        """Project the first channels of the input once, where they are the same at every step.

        Build the cell for all channels. Then `cell(x, states, constant=cell.project_constant(c))` gives
        the result of `cell(concatenate([c, x]), states)` with less work at each step.
        """
        if not self.built:
            raise ValueError(f"Build '{self.name}' for all its input channels first: `cell.build(shape)`.")
        x = self.inward(ops.cast(constant, self.compute_dtype))
        if training and self.dropout:
            x = keras.random.dropout(x, self.dropout, seed=self.seed_generator)
        input_maps = self.recurrence(x, self.starting_state(dimensions(x), x.dtype), None).input_maps
        return [input_map._replace(bias=None)(x) for input_map in input_maps if input_map is not None]

    def call(
        self,
        inputs: Tensor,
        states: Nested[Tensor] = None,
        training: bool = False,
        constant: Tensors | None = None,
    ) -> tuple[Tensor, Any]:
        """Take one step, from `states` or else from the initial state. Return the output and new states."""
        x = self.inward(inputs)
        if states is None:
            state = self.starting_state(dimensions(x), x.dtype)
        else:
            state = [self.inward(s) for s in keras.tree.flatten(states)]
        start = 0 if constant is None else self.input_shape_built[-1] - x.shape[-1]
        if start + x.shape[-1] != self.input_shape_built[-1]:
            raise ValueError(
                f"'{self.name}' takes {self.input_shape_built[-1]} channels. Received: {x.shape[-1]}"
            )
        noise = None
        if training:
            noise = self._scratch.noise or self.draw_noise(dimensions(x), dimensions(state[0]), x.dtype)
        recurrence = self.recurrence(x, state, noise, start)
        projected = recurrence.project()
        if constant is not None:
            fed = [i for i, input_map in enumerate(recurrence.input_maps) if input_map is not None]
            parts = len(fed) // len(constant)  # dropout may give each gate an input map of its own
            for i, part in zip(fed, [p for c in constant for p in ops.split(c, parts, -1)], strict=True):
                projected[i] = projected[i] + part
        new = [self.outward(s) for s in recurrence.advance(projected, state)[0]]
        return new[0], new[0] if ops.is_tensor(states) else new

    def compute_output_shape(
        self, inputs_shape: Shape, states_shape: Shape | Sequence[Shape] | None = None
    ) -> Any:
        shapes = [self.outward(shape) for shape in self.state_shapes(self.inward(inputs_shape))]
        single = states_shape is not None and not keras.tree.is_nested(states_shape[0])
        return shapes[0], shapes[0] if single else shapes

    # `keras.layers.RNN` calls these in turn, to keep one draw of dropout for a whole sequence.

    def get_dropout_mask(self, step_input: Tensor) -> None:
        self._scratch.inputs = self.inward(step_input)

    def get_recurrent_dropout_mask(self, step_input: Tensor) -> None:
        shapes = dimensions(self._scratch.inputs), dimensions(self.inward(keras.tree.flatten(step_input)[0]))
        self._scratch.noise = self.draw_noise(*shapes, self.compute_dtype)

    def reset_dropout_mask(self) -> None:
        self._scratch.inputs = self._scratch.noise = None

    # Saving.

    def arguments(self) -> dict[str, Any]:
        """The part of the config that a layer passes on to its cell."""
        return arguments_of(self)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.arguments()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Cell:
        return restore(cls, config)
