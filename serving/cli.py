"""The `gated-serving` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import Any

from serving.commands import exit_code
from serving.errors import ServingError

# Each command's module and summary. A module gives EXAMPLE, `configure(parser)` and `run(arguments)`,
# and only the one that is called for is imported.
COMMANDS = {
    "predict": ("serving.commands.predict", "Run a model over a file of sequences."),
    "serve": ("serving.commands.serve", "Serve models over HTTP with the Open Inference Protocol."),
    "flow": ("serving.flow.command", "Estimate optical flow in images or a video with RAFT."),
    "inspect": ("serving.commands.inspect", "Show a model's inputs, outputs, states and batching."),
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from serving.version import version

        print(f"gated-serving {version()}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 1 for a failure, 2 for a wrong usage."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="gated-serving",
        description="Run models exported by keras-gated.",
        epilog="example:\n  gated-serving predict model.onnx input.parquet -o output.parquet",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if words[:1] == [name]:
            module = importlib.import_module(module_name)
            module.configure(command)
            command.epilog = f"example:\n  {module.EXAMPLE}"
            command.set_defaults(run=module.run)
    return exit_code(parser.prog, parser.parse_args(words), ServingError, OSError)
