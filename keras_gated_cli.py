"""The `keras-gated` command.

It lies outside the package, whose import loads TensorFlow, so that it can first answer `--help` and quieten
TensorFlow's log.
"""

import argparse
import importlib
import importlib.metadata
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from serving.commands import exit_code
from serving.names import split_names

CHECKPOINTS = (".pth", ".pt", ".npz", ".safetensors")


def _parser() -> argparse.ArgumentParser:
    def described(summary: str, example: str) -> dict[str, Any]:
        layout = argparse.RawDescriptionHelpFormatter
        return {
            "description": summary,
            "epilog": f"example:\n  keras-gated {example}",
            "formatter_class": layout,
        }

    parser = argparse.ArgumentParser(
        "keras-gated", **described("Export and try gated recurrent models.", "demo")
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {importlib.metadata.version('keras-gated')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "Train, export and serve a speaker classifier."
    demo = commands.add_parser("demo", help=summary, **described(summary, "demo -o demo-output"))
    demo.add_argument(
        "-o", "--output", type=Path, default=Path("demo-output"), help="the folder for its files"
    )
    demo.set_defaults(run=_demo)

    summary = "Export a saved model, checked against Keras."
    export = commands.add_parser(
        "export", help=summary, **described(summary, "export model.keras -o model.onnx")
    )
    export.add_argument(
        "model", type=Path, help="a .keras or .h5 file of any Keras from 2.0 on, or a RAFT checkpoint"
    )
    export.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="a .onnx or .tflite file, or a folder for a SavedModel",
    )
    export.add_argument(
        "--streaming", action="store_true", default=None, help="make the states inputs and outputs"
    )
    export.add_argument(
        "--features",
        action="append",
        default=[],
        metavar="[INPUT=]A,B,C",
        help="name the features in order, so that files are read by name; once for each input",
    )
    export.add_argument(
        "--classes",
        action="append",
        default=[],
        metavar="[OUTPUT=]A,B,C",
        help="name the classes in order, so that results have labels; once for each output",
    )
    export.add_argument("--allow-missing", action="store_true", help="let NaN reach a model that fills it in")
    export.add_argument(
        "--weights", choices=["float32", "float16", "int8"], help="store the weights in this type"
    )
    export.add_argument(
        "--lengths", action="store_true", help="give the graph optional inputs of row lengths"
    )
    export.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module first, such as the one that registers your own cell",
    )
    export.set_defaults(run=_export)
    return parser


def _demo(arguments: argparse.Namespace) -> None:
    from keras_gated.demo import run

    run(arguments.output)


def _export(arguments: argparse.Namespace) -> None:
    if not arguments.model.exists():
        raise ValueError(f"There is no file {arguments.model}. Save one with `model.save('model.keras')`.")
    from keras_gated import api

    sys.path.insert(0, os.getcwd())
    for module in arguments.modules:
        importlib.import_module(module)
    given = {name: _names(getattr(arguments, name)) for name in ("features", "classes")}
    given |= {name: getattr(arguments, name) for name in ("allow_missing", "weights", "lengths")}
    options: dict[str, Any] = {name: value for name, value in given.items() if value}
    ending = arguments.output.suffix.lower()
    if options and ending != ".onnx":
        option = next(iter(options)).replace("_", "-")
        raise ValueError(f"Only an ONNX export stores --{option}. Give an output that ends in .onnx.")
    is_raft = arguments.model.suffix.lower() in CHECKPOINTS
    model = (api.RAFT.from_checkpoint if is_raft else api.load_model)(arguments.model)
    export: Any = {".onnx": api.export_onnx, ".tflite": api.export_litert}.get(ending, api.export_saved_model)
    print(export(model, arguments.output, streaming=arguments.streaming, **options))


def _names(choices: Sequence[str]) -> list[str] | dict[str, list[str]]:
    """The values of an option that is given once for each tensor, or as one list. A name may hold "=" too."""
    pairs = [re.fullmatch(r"([\w.:/-]+)=(.+)", choice) for choice in choices]
    if pairs and all(pairs):
        return {pair[1]: split_names(pair[2]) for pair in pairs if pair}
    return [name for choice in choices for name in split_names(choice)]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 1 for a failure, 2 for a wrong usage."""
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it announces itself at any log level
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="keras|tensorflow")
        return exit_code("keras-gated", arguments, ValueError, OSError, ImportError)
