"""`gated-serving serve`."""

import argparse
import signal
import socket
import sys
from pathlib import Path

from serving.commands import positive
from serving.errors import ServingError
from serving.server.limits import Limits

EXAMPLE = "gated-serving serve vowels.onnx tagger.onnx --port 8000"
LIMITS = {
    "max_body": "bytes in a request, also after decompression",
    "max_steps": "steps in a request, over all its rows",
    "max_queue": "requests accepted and not yet answered",
    "max_streams": "live streams",
}
SHUTDOWN_SECONDS = 120


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="an exported .onnx file, served under its stem")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--host", default="127.0.0.1", help="there is no authentication or TLS (default: %(default)s)")
    add("--threads", type=positive, metavar="N", help="batches to run at once (default: one for each core)")
    add = parser.add_argument_group("limits").add_argument
    for name, meaning in LIMITS.items():
        option, default = f"--{name.replace('_', '-')}", getattr(Limits, name)
        add(option, type=positive, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add(
        "--stream-idle",
        type=float,
        default=Limits.stream_idle,
        metavar="SECONDS",
        help="after which an unused stream expires (default: %(default)g)",
    )


def run(arguments: argparse.Namespace) -> None:
    try:
        import uvicorn

        from serving.server.app import create_app
    except ModuleNotFoundError as error:
        raise ServingError(f"The server needs {error.name}. Install the `server` extra.") from None
    if not arguments.stream_idle > 0:
        raise ServingError("--stream-idle must be more than 0 seconds.")
    limits = Limits(**{name: getattr(arguments, name) for name in (*LIMITS, "stream_idle")})
    config = uvicorn.Config(
        create_app(arguments.models, limits, arguments.threads),
        log_config=None,  # the default would close the log handlers that the process already has
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=600,  # tritonclient does not expect its pooled connections to close
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    with _listen(arguments.host, arguments.port) as listener:
        # uvicorn raises the signal again after its orderly shutdown, and that is no failure.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        host, port = listener.getsockname()[:2]
        names = ", ".join(Path(model).stem for model in arguments.models)
        print(f"Serving {names} at http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr)
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise ServingError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
