"""Triton's two shorter forms of a request: one raw tensor, and the plain object of `/generate`."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from typing import Any

import msgspec
import numpy as np

from serving import jsonio
from serving.runtime.generation import Generate
from serving.runtime.tasks import Predict
from serving.server import protocol, tensors
from serving.server.limits import Limits, Refusal
from serving.server.protocol import Parameters, Request
from serving.server.served import Served, ServedSequences
from serving.signature import Tensor

MAX_TOKENS = 16  # the default, as in Triton's back end for vLLM
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def raw_request(body: bytes, model: Served, limits: Limits) -> Request:
    """One record of a model's only input, whose free axis follows from the body's size."""
    tensor, *others = model.signature.inputs
    if others or tensor.shape.count(None) > 1 or (tensor.is_text and tensor.shape not in ((), (1,))):
        raise Refusal(
            "With Inference-Header-Content-Length: 0, the model must have one input, with one string or with "
            "at most one free axis. Send a JSON header."
        )
    if tensor.is_text:
        block = np.array([body], object)
    else:
        dtype = np.dtype(tensor.dtype)
        free = max(len(body) // (dtype.itemsize * math.prod(size or 1 for size in tensor.shape)), 1)
        shape = [1, *(size or free for size in tensor.shape)]
        block = tensors.from_bytes(tensor.name, tensors.DATATYPES[dtype], shape, memoryview(body), limits)
    return Request(len(body), None, {tensor.name: block}, {}, Parameters(binary_data_output=True), Predict())


def generation_request(
    body: bytes, header_length: bytes | None, find: Callable[[], Served], limits: Limits
) -> Request:
    """An inference request, or an object whose fields are one record's inputs, and parameters."""
    try:
        fields = _FIELDS.decode(body) if header_length is None and b'"inputs"' not in body[:4096] else None
    except msgspec.DecodeError, RecursionError, UnicodeError:
        fields = None
    if fields is None or "inputs" in fields:
        return protocol.decode(body, header_length, limits, "generate")
    model = find()
    inputs = _inputs(model.signature.inputs, fields)
    message: dict[str, Any] = {"inputs": inputs, "id": fields.pop("id", None)}
    try:
        nested = msgspec.json.decode(fields.pop("parameters", b"{}"), type=dict[str, msgspec.Raw] | None)
    except msgspec.DecodeError:
        raise Refusal("The request's 'parameters' must be an object.") from None
    message["parameters"] = {"max_tokens": MAX_TOKENS, **fields, **(nested or {})}
    request = protocol.decode(msgspec.json.encode(message), None, limits, "generate")
    task = request.task
    if not (
        isinstance(task, Generate)
        and isinstance(model, ServedSequences)
        and task.spelling(model.engine).names
    ):
        raise Refusal("This route answers with generated text, which this request has none of. Use /infer.")
    return replace(request, is_plain=True)


def _inputs(wanted: Sequence[Tensor], fields: dict[str, msgspec.Raw]) -> list[dict[str, Any]]:
    """Take the inputs out of the fields. `text_input` is the one that no other field names."""
    missing = [tensor.name for tensor in wanted if tensor.name not in fields]
    if len(missing) == 1 and "text_input" in fields:
        fields[missing.pop()] = fields.pop("text_input")
    if missing or not all(tensor.is_text and tensor.shape in ((), (1,)) for tensor in wanted):
        raise Refusal(
            f"Without 'inputs', a request has a string for each of {[tensor.name for tensor in wanted]}, one "
            "of which may be called 'text_input'. For a model that takes anything else, give 'inputs'."
        )
    return [{"name": t.name, "datatype": "BYTES", "shape": [1], "data": [fields.pop(t.name)]} for t in wanted]


def text_answer(about: bytes, request: Request, blocks: Mapping[str, np.ndarray]) -> protocol.Answer:
    """The answer to a plain object."""
    return [
        protocol.opening(about, request),
        b',"text_output":%b}' % jsonio.dumps(blocks["text"][0]),
    ], protocol.JSON
