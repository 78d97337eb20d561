"""A layer as machine code with packed weights."""

from copy import replace

import numpy as np

from gated_kernel.codegen import integer
from gated_kernel.runtime import arrays, jit, program
from serving.runtime.kernel.layer import Layer
from serving.runtime.kernel.operator import Binding
from serving.runtime.kernel.scope import Weight


class Compiled:
    """Starts to compile as it is made. `pack` waits for that.

    Attributes:
        is_integer: Whether any of its products is computed in integers.
    """

    def __init__(self, layer: Layer, may_be_integer: bool) -> None:
        maps, self._parameters = list(layer.step.maps), [weight.values for weight in layer.parameters]
        numbers = [number for number, linear in enumerate(maps) if linear.weight is None]
        for position, number in enumerate(numbers):
            if may_be_integer and integer.is_faster(maps[number], jit.host()):
                parameter = _integer_parameter(layer.parameters[position])
                if parameter is not None:
                    maps[number], self._parameters[position] = (
                        maps[number]._replace(is_integer=True),
                        parameter,
                    )
        self._step, self._options = replace(layer.step, maps=maps), layer.options
        self._code = program.build(self._step, self._options, "inference")
        self.is_integer = any(linear.is_integer for linear in maps)

    def pack(self) -> None:
        self._packed = arrays.pack(self._code, self._step, self._options, self._parameters)
        self._parameters = []

    def bind(self, threads: int) -> Binding:
        return Binding(self._code, self._options.mask, self._packed, threads)


def _integer_parameter(weight: Weight) -> np.ndarray | None:
    """None unless the matrix is 8-bit integers times a scale for each of its rows or each of its columns."""
    if weight.scales is None:
        return None
    values, scales = (array.reshape(array.shape[-2:]) for array in (weight.values, weight.scales))
    with np.errstate(all="ignore"):
        integers = np.rint(values / scales)
        if not (np.array_equal(integers * scales, values) and np.abs(integers).max() <= 128):
            return None
    if (scales == scales[:1]).all():
        return integer.parameter(integers, np.ones(len(scales)), scales[0])
    if (scales == scales[:, :1]).all():
        return integer.parameter(integers, scales[:, 0], np.ones(len(scales.T)))
    return None
