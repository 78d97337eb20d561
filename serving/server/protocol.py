"""Requests and answers of the Open Inference Protocol: JSON, optionally followed by raw tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from serving import jsonio
from serving.runtime.forecasting import Forecast
from serving.runtime.generation import Generate
from serving.runtime.tasks import DecodeCtc, Predict, Task
from serving.server import tensors
from serving.server.limits import MAX_BEAMS, Limits, Refusal, require_within
from serving.server.tensors import MAX_TENSORS, JsonArray
from serving.signature import Tensor

Headers = dict[bytes, bytes]
Answer = tuple[list[bytes], Headers]

HEADER_LENGTH = b"inference-header-content-length"
JSON: Headers = {b"content-type": b"application/json"}
MAX_FIELD = 2**16  # bytes in a request's parameters or id, or in a shape
TASKS: dict[str, Any] = {"generate": Generate, "forecast": Forecast, "decode_ctc": DecodeCtc}
_PREDICT = Predict()
_Name = Annotated[str, Meta(max_length=256)]


class _InputParameters(Struct, frozen=True, gc=False):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None


class _Input(Struct, gc=False):
    name: _Name
    datatype: _Name
    shape: Raw
    data: Raw = Raw()
    parameters: _InputParameters | None = None


class OutputParameters(Struct, frozen=True, gc=False):
    """How a request wants an output."""

    binary_data: bool | None = None
    classification: Annotated[int, Meta(ge=0)] = 0
    shared_memory_region: str | None = None


class _Output(Struct, gc=False):
    name: _Name
    parameters: OutputParameters | None = None


class Parameters(Struct, frozen=True, gc=False):
    """A request's own parameters. Those of its task lie beside them."""

    binary_data_output: bool = False
    sequence_id: int | _Name | None = None
    sequence_start: bool = False
    sequence_end: bool = False
    task: Literal["generate", "forecast", "decode_ctc"] | None = None
    max_tokens: Raw = Raw()
    iterations: Annotated[int, Meta(ge=1)] | None = None
    warm_start: bool = False
    sample_rate: int | None = None


class _Message(Struct, gc=False):
    inputs: Annotated[list[_Input], Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[list[_Output], Meta(max_length=MAX_TENSORS)] | None = None
    id: Annotated[str, Meta(max_length=MAX_FIELD)] | None = None
    parameters: Raw = Raw(b"{}")


class _IndexRequest(Struct):
    ready: bool = False


_MESSAGE = msgspec.json.Decoder(_Message)
_PARAMETERS = msgspec.json.Decoder(Parameters | None)
_SHAPE = msgspec.json.Decoder(Annotated[list[int], Meta(max_length=tensors.MAX_RANK)])
_NO_PARAMETERS, USUAL_OUTPUT = Parameters(), OutputParameters()


@dataclass(slots=True)
class Request:
    """A decoded inference request. With no `outputs`, it asks for all.

    If it `is_plain`, it came as the object of Triton's generate extension, and is answered in that form.
    """

    size: int  # bytes
    id: str | None
    tensors: dict[str, np.ndarray]
    outputs: dict[str, OutputParameters]
    parameters: Parameters
    task: Task
    is_plain: bool = False


def describe(tensor: Tensor) -> dict[str, Any]:
    """A tensor's entry in a model's metadata."""
    shape = [-1, *(size or -1 for size in tensor.shape)]
    return {"name": tensor.name, "datatype": tensors.DATATYPES[np.dtype(tensor.dtype)], "shape": shape}


def decode(body: bytes, header_length: bytes | None, limits: Limits, task: str | None = None) -> Request:
    """Parse a request's body, or raise Refusal or ServingError. `task` is for one that names none."""
    split = len(body)
    if header_length is not None:
        split = int(header_length) if header_length.isdigit() and len(header_length) < 20 else 0
        if not 0 < split <= len(body):
            raise Refusal(f"Inference-Header-Content-Length must be the JSON's size, at most {len(body)}.")
    (text, arrays), raw = tensors.set_numbers_aside(body, split), memoryview(body)[split:]
    if len(text) > MAX_FIELD:
        require_within(JsonArray(text, 0, len(text)).items(), 2 * limits.max_strings, "strings and fields")
    message = _message(text)
    parameters = _part("parameters", message.parameters, _PARAMETERS) or _NO_PARAMETERS
    if (parameters.sequence_start or parameters.sequence_end) and not parameters.sequence_id:
        raise Refusal('sequence_start and sequence_end need a sequence_id other than 0 and "".')
    outputs = {entry.name: entry.parameters or USUAL_OUTPUT for entry in message.outputs or ()}
    if outputs and any(asked.shared_memory_region for asked in outputs.values()):
        raise Refusal("The shared memory extension is not supported.")
    given = {}
    for entry in message.inputs:
        name, datatype, shape = entry.name, entry.datatype, _part("shape", entry.shape, _SHAPE)
        if name in given:
            raise Refusal(f"Input {name!r} is given twice.")
        if datatype not in tensors.DTYPES:
            raise Refusal(
                f"Input {name!r} has datatype {datatype!r:.20}. Use one of {', '.join(tensors.DTYPES)}."
            )
        if min(shape, default=1) < 1 or max(shape, default=1) >= 2**63:
            raise Refusal(
                f"Input {name!r} is empty or has a bad shape, {shape!r:.80}. Every size is 1 or more."
            )
        size = entry.parameters.binary_data_size if entry.parameters else None
        if size is None:
            array = arrays.get(data := bytes(entry.data)) or JsonArray(data, 0, len(data))
            given[name] = tensors.from_json(name, datatype, shape, array, limits)
        elif size > len(raw):
            raise Refusal(
                f"Input {name!r} has a binary_data_size of {size}, and the body has {len(raw)} left."
            )
        else:
            given[name], raw = tensors.from_bytes(name, datatype, shape, raw[:size], limits), raw[size:]
    if len(raw):
        raise Refusal(f"The body has {len(raw)} bytes that belong to no input. Check each binary_data_size.")
    task = parameters.task or task or ("generate" if parameters.max_tokens else None)
    return Request(
        len(body), message.id, given, outputs, parameters, _task(task, message) if task else _PREDICT
    )


def asks_for_ready(body: bytes) -> bool:
    """Whether a request for the repository's index wants only the versions that are ready."""
    return _part("body", Raw(body.strip() or b"{}"), msgspec.json.Decoder(_IndexRequest)).ready


def _message(text: bytes) -> _Message:
    try:
        return _MESSAGE.decode(text)
    except msgspec.ValidationError as error:
        raise Refusal(f"The request does not follow the protocol: {error!s:.300}.") from None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise Refusal(f"The request is not valid JSON: {error}.") from None


def _part(name: str, text: Raw, decoder: msgspec.json.Decoder[Any]) -> Any:
    if len(text) > MAX_FIELD:
        raise Refusal(f"The request's {name!r} is over the limit of {MAX_FIELD} bytes.")
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refusal(f"The request's {name!r} cannot be used: {str(error).rstrip('.'):.300}.") from None


def _task(name: str, message: _Message) -> Task:
    task = _part("parameters", message.parameters, msgspec.json.Decoder(TASKS[name]))
    if task.beam_size > MAX_BEAMS:
        raise Refusal(f"beam_size is over the limit of {MAX_BEAMS}.", 413)
    return task


def encode(about: bytes, request: Request, blocks: Mapping[str, np.ndarray]) -> Answer:
    """Return an answer's body, in pieces, and its headers. `about` has the model's name and version."""
    text, raw = [opening(about, request) + b',"outputs":['], list[bytes]()
    is_binary = False
    for index, (name, block) in enumerate(blocks.items()):
        entry = {"name": name, "datatype": tensors.DATATYPES[block.dtype], "shape": block.shape}
        text.append((b"," if index else b"") + jsonio.dumps(entry)[:-1])
        binary = request.outputs.get(name, USUAL_OUTPUT).binary_data
        if request.parameters.binary_data_output if binary is None else binary:
            raw += (pieces := tensors.to_bytes(block))
            text.append(b',"parameters":{"binary_data_size":%d}}' % sum(map(len, pieces)))
            is_binary = True
        else:
            text += [b',"data":[', *tensors.to_json(block), b"]}"]
    text.append(b"]}")
    if not is_binary:
        return text, JSON
    return text + raw, {
        b"content-type": b"application/octet-stream",
        HEADER_LENGTH: b"%d" % sum(map(len, text)),
    }


def opening(about: bytes, request: Request) -> bytes:
    """The start of a JSON object that says whose answer it is."""
    return about[:-1] if request.id is None else about[:-1] + b',"id":' + jsonio.dumps(request.id)
