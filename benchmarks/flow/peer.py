"""Drives `torchvision_raft.py` in the peer's environment."""

import contextlib
import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.measure import peer_python


@contextlib.contextmanager
def torchvision() -> Iterator[Callable[..., Any]]:
    """Yield `call(method, *arguments)`, which runs a method of the peer and returns its result."""
    command = [peer_python("torchvision"), "-P", "-Wignore", Path(__file__).with_name("torchvision_raft.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def call(*request: Any) -> Any:
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call
