"""The commands of `gated-serving`, a module each."""

import argparse
import sys
from collections.abc import Callable


def exit_code(program: str, arguments: argparse.Namespace, *mistakes: type[Exception]) -> int:
    """Call `arguments.run`. An error of one of the kinds in `mistakes` becomes a line of text."""
    try:
        arguments.run(arguments)
    except MemoryError as error:
        cause = f" {error}." if str(error) else ""
        print(f"{program}: There is not enough memory.{cause} Free some, and run it again.", file=sys.stderr)
        return 1
    except mistakes as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{program}: interrupted.", file=sys.stderr)
        return 130
    return 0


def add_provider(add: Callable[..., object]) -> None:
    """Declare `--provider`, given a parser's `add_argument`."""
    add(
        "--provider",
        action="append",
        dest="providers",
        metavar="NAME",
        help="onnxruntime's execution provider, such as CUDAExecutionProvider (default: the CPU's)",
    )


def positive(text: str) -> int:
    """An argument type for counts."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)
