"""Opens an ONNX file in onnxruntime."""

import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import BytesValue

from serving.errors import ModelError, ServingError

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
"""The names of execution providers in order of preference, each with or without its options."""

CPU = "CPUExecutionProvider"
_REMEDY = "Export the model with `keras-gated export`."
# Field numbers in ONNX's protobuf schema. The `onnx` package would be a large dependency for these few.
_METADATA, _GRAPH, _INPUT = 14, 7, 11
_INT32_VECTOR = bytes.fromhex("0a06 0806 1202 0a00")


@contextmanager
def loading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn whatever is wrong with a file into a ModelError that names it."""
    if (Path(path) / "saved_model.pb").exists() or Path(path).suffix == ".tflite":
        raise ModelError(
            f"{path} is for TensorFlow or LiteRT, and `serving` runs ONNX. Make that with "
            "`keras-gated export model.keras -o model.onnx`."
        )
    try:
        yield
    except OSError as error:
        raise ModelError(f"Cannot load {path}: {error.strerror}. Give an exported .onnx file.") from error
    except ValueError as error:
        if Path(path).suffix.lower() in (".h5", ".hdf5") or zipfile.is_zipfile(path):
            raise ModelError(
                f"{path} holds a model for training, and `serving` runs exports. Make one with "
                f"`keras-gated export {path} -o model.onnx`."
            ) from error
        raise ModelError(f"Cannot load {path}: {error}") from error


def read_metadata(content: bytes) -> dict[str, str]:
    """A model's metadata, without loading its graph."""

    def parts(message: bytes) -> list[Any]:
        return list(UnknownFieldSet(Empty.FromString(message)))

    try:
        entries = [parts(part.data) for part in parts(content) if part.field_number == _METADATA]
        return {entry[0].data.decode(): entry[-1].data.decode() for entry in entries if entry}
    except (DecodeError, TypeError, AttributeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is damaged or not an ONNX file. {_REMEDY}") from error


def with_inputs(content: bytes, names: Sequence[str]) -> bytes:
    """Make some int32 vectors among a model's constants its optional inputs. Joined protobufs are merged."""

    def part(number: int, value: bytes) -> bytes:
        return bytes([number << 3 | 2]) + BytesValue(value=value).SerializeToString()[1:]

    inputs = [part(_GRAPH, part(_INPUT, part(1, name.encode()) + part(2, _INT32_VECTOR))) for name in names]
    return b"".join([content, *inputs])


def check_providers(providers: Providers | None) -> Providers:
    """Raise ServingError unless onnxruntime has them all. It would go on without a missing one."""
    available = onnxruntime.get_available_providers()
    providers = [providers] if isinstance(providers, str) else list(providers or [CPU])
    for name in map(_name, providers):
        if name not in available:
            raise ServingError(
                f"This onnxruntime has no provider {name!r}, only {available}. Install a build that has it, "
                "such as onnxruntime-gpu."
            )
    return providers


def open_session(
    content: bytes,
    path: Path,
    threads: int,
    providers: Providers = (CPU,),
    is_shared: bool = False,
    **settings: Any,
) -> onnxruntime.InferenceSession:
    """Load the model that was read from `path`. `settings` are attributes of `SessionOptions`."""
    options = onnxruntime.SessionOptions()
    # Failures reach the caller as exceptions, so nothing is logged.
    for name, value in {"intra_op_num_threads": threads, "log_severity_level": 4, **settings}.items():
        setattr(options, name, value)
    folder = str(path.resolve().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    options.add_session_config_entry("session.force_spinning_stop", str(int(is_shared)))
    try:
        session = onnxruntime.InferenceSession(content, options, list(providers), enable_fallback=False)
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise_if_out_of_memory(error)
        raise ModelError(f"it is damaged, or onnxruntime cannot run it: {str(error).strip()}") from error
    if failed := [name for name in map(_name, providers) if name not in session.get_providers()]:
        raise ModelError(f"the provider {failed[0]} did not start. Check its libraries and its device.")
    return session


def raise_if_out_of_memory(error: Exception) -> None:
    """Raise MemoryError if that is what an error of onnxruntime means. It has no type for it."""
    words = r"bad.alloc|(failed to|cannot) allocate|out of memory|available memory|pthread_create"
    if isinstance(error, MemoryError) or re.search(words, str(error), re.IGNORECASE):
        raise MemoryError("onnxruntime could not get what the model needs") from error


def _name(provider: Any) -> str:
    return provider if isinstance(provider, str) else provider[0]
