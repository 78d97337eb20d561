"""`gated-serving inspect`."""

import argparse
import json
import textwrap
from typing import Any

from serving.commands import add_load_options, load_options
from serving.signature import Tensor

EXAMPLE = "gated-serving inspect model.onnx"
BATCHING = {
    "padded": "records of any lengths share a call",
    "equal": "only records of equal shapes share a call",
    "single": "each record runs alone",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an exported .onnx file")
    parser.add_argument("--json", action="store_true", help="print the signature as JSON")
    add_load_options(parser.add_argument)


def run(arguments: argparse.Namespace) -> None:
    from serving.runtime.model import LoadOptions, Model
    from serving.runtime.records import describe_shape

    model = Model(arguments.model, 1, LoadOptions(**load_options(arguments)))
    signature = model.signature
    if arguments.json:
        print(json.dumps(_with_defaults(signature) | {"operators": model.graph.choices}, indent=2))
        return
    states = [Tensor(state.name, state.dtype, state.shape) for state in signature.states]
    for title, tensors in (("Inputs", signature.inputs), ("Outputs", signature.outputs), ("States", states)):
        if tensors:
            print(f"{title} (of one record):")
        for tensor in tensors:
            tokens = f", tokens 0 to {tensor.vocabulary - 1}" if tensor.vocabulary else ""
            kind = "text" if tensor.is_text else tensor.dtype
            gaps = ", may have missing values" if tensor.allow_missing else ""
            whole = ", whole with every push or prompt" if tensor.is_whole else ""
            print(f"  {tensor.name}: {kind} {describe_shape(tensor)}{tokens}{gaps}{whole}")
            if tensor.features:
                print(f"    features: {', '.join(tensor.features)}")
            if tensor.targets:
                print(f"    targets: {', '.join(tensor.targets)}")
            if tensor.classes:
                print(f"    classes: {textwrap.shorten(', '.join(tensor.classes), 400, placeholder=' ...')}")
                print(f"    label: {tensor.labelling}")
            for text in (feed.text for feed in tensor.ids if feed.text):
                print(f"    vocabulary: {len(text.words):,} entries")
    if signature.layout:
        print(f"Table: {signature.layout}")
    for line in signature.timing:
        print(line[0].upper() + line[1:])
    if signature.raft:
        print(f"RAFT-{signature.raft.size}, {signature.raft.iterations} iterations")
    print(f"Streaming: {'yes' if states else 'no'}")
    print(
        f"Batching: {BATCHING[signature.batching]}" + (f" ({signature.reason})" if signature.reason else "")
    )
    if signature.routes:
        print("Layers:", *signature.routes, sep="\n  ")
    if model.graph.choices:
        print("On this machine:", *model.graph.choices, sep="\n  ")


def _with_defaults(value: Any) -> Any:
    """A part of a signature as it is stored, and with the fields that have their defaults."""
    import msgspec  # here, as every command's start imports this module

    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.fields(value)
        return {field.encode_name: _with_defaults(getattr(value, field.name)) for field in fields}
    return list(map(_with_defaults, value)) if isinstance(value, tuple) else value
