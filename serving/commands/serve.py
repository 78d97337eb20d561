"""`gated-serving serve`."""

import argparse
import gc
import logging
import math
import signal
import socket
import sys

from serving.commands import add_load_options, load_options, positive
from serving.errors import ServingError
from serving.server import log
from serving.server.limits import Limits

EXAMPLE = """gated-serving serve vowels.onnx tagger.onnx --port 8000
  gated-serving serve models/ --host 0.0.0.0 --api-key-file keys.txt --tls-cert cert.pem --tls-key key.pem"""
LIMITS = {
    "max_body": "bytes in a request, also after decompression",
    "max_steps": "steps in a request, over all its rows",
    "max_queue": "requests accepted and not yet answered",
    "max_streams": "live streams",
    "stream_idle": "after which an unused stream expires",
    "header_seconds": "in which a request's headers must arrive",
    "body_seconds": "in which its body must arrive",
}
SHUTDOWN_SECONDS = 120
SWITCH_SECONDS = 1e-3  # how long a thread that runs Python may keep the event loop waiting


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="an .onnx file, or a folder of NAME/VERSION/model.onnx")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--threads", type=positive, metavar="N", help="batches of a size to run at once (default: the cores)")
    add_load_options(add)
    add("--log-requests", action="store_true", help="log every call, not only failures and model events")
    add = parser.add_argument_group("access").add_argument
    add("--api-key-file", metavar="FILE", help="keys, one a line, to send as `Authorization: Bearer KEY`")
    add("--tls-cert", metavar="FILE", help="serve HTTPS with this PEM certificate chain")
    add("--tls-key", metavar="FILE", help="its private key, unless the certificate's file holds it")
    add = parser.add_argument_group("limits").add_argument
    for name, meaning in LIMITS.items():
        option, default = f"--{name.replace('_', '-')}", getattr(Limits, name)
        kind, metavar = (_seconds, "SECONDS") if isinstance(default, float) else (positive, "N")
        add(option, type=kind, default=default, metavar=metavar, help=f"{meaning} (default: {default:.0f})")


def run(arguments: argparse.Namespace) -> None:
    try:
        import uvicorn

        from serving.compat.connections import with_deadlines
        from serving.server.app import create_app
    except ModuleNotFoundError as error:
        raise ServingError(f"The server needs {error.name}. Install the `server` extra.") from None
    if arguments.tls_key and not arguments.tls_cert:
        raise ServingError("--tls-key needs its certificate. Give --tls-cert too.")
    limits, handler = Limits(**{name: getattr(arguments, name) for name in LIMITS}), log.ToStandardError()
    logging.getLogger().addHandler(handler)
    log.LOGGER.setLevel(logging.INFO)
    try:
        options = {
            name: getattr(arguments, name) for name in ("api_key_file", "log_requests")
        } | load_options(arguments)
        app = create_app(arguments.models, limits, arguments.threads, **options)
        config = uvicorn.Config(
            app,
            http=with_deadlines(limits, app.log),
            ssl_certfile=arguments.tls_cert,
            ssl_keyfile=arguments.tls_key,
            log_config=None,  # the default would close the log handlers that the process already has
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=600,  # tritonclient does not expect its pooled connections to close
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        try:
            config.load()
        except OSError as error:
            raise ServingError(
                f"Cannot use --tls-cert and --tls-key ({error}). Give a PEM certificate and its private key."
            ) from None
        server = uvicorn.Server(config)
        with _listen(arguments.host, arguments.port) as listener:
            # uvicorn raises the signal again after its orderly shutdown, and that is no failure.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: setattr(server, "should_exit", True))
            if hasattr(signal, "SIGHUP"):
                signal.signal(signal.SIGHUP, lambda *_: app.reload())
            host, port = listener.getsockname()[:2]
            address = (
                f"{'https' if config.is_ssl else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
            )
            print(
                f"Serving {', '.join(app.repository.models) or 'no model yet'} at {address}", file=sys.stderr
            )
            sys.setswitchinterval(SWITCH_SECONDS)
            gc.freeze()  # the collector need not walk the libraries again
            with handler.writing():
                server.run([listener])
    finally:
        logging.getLogger().removeHandler(handler)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected more than 0 seconds, not {text!r}")
    return float(text)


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
