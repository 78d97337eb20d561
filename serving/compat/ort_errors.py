"""onnxruntime's exceptions, which it keeps in a private module."""

from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

# Those that an input can cause. onnxruntime raises the same types for some failures of its own.
RUN_ERRORS = (Fail, InvalidArgument, RuntimeException)
