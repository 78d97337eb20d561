"""What all generated tests share: cases, the process that each needs, and making a failing one small.

A kind of case is a subclass of `Case`. To join `make fuzz`, name its module in `KINDS`.
"""

import dataclasses
import importlib
import pickle
import subprocess
import sys
import time
import traceback
from collections import Counter
from copy import replace
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
# Each module's kind of case, and its share of a fuzzing run's time.
KINDS = {
    "layers": ("LayerCase", 4),
    "training": ("TrainingCase", 1),
    "operators": ("OperatorCase", 1),
    "damaged_steps": ("DamagedStepCase", 1),
    "exports": ("ExportCase", 4),
    "tables": ("TableCase", 3),
    "old_files": ("OldFileCase", 2),
    "audio": ("AudioCase", 2),
    "tagging": ("CrfCase", 1),
    "translation": ("TranslationCase", 2),
    "requests": ("RequestsCase", 1),
}


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Case:
    """All that decides a test. Its `repr` is the code that makes it, and each default is the simplest value.

    Attributes:
        threads: TensorFlow's intra-op threads, which the kernel follows. 0 is TensorFlow's default.
    """

    seed: int = 0
    threads: int = 0

    @classmethod
    def draw(cls, random):
        """Yield related cases, usually one."""
        raise NotImplementedError

    def check(self):
        """Raise if the product is wrong. May return a word on how it passed, which `make fuzz` counts."""
        raise NotImplementedError

    def __repr__(self):
        changed = [f"{name}={value!r}" for name, value, default in self._fields() if value != default]
        return f"{type(self).__name__}({', '.join(changed)})"

    def but(self, **changes):
        return replace(self, **changes)

    def simpler(self):
        for name, value, default in self._fields():
            if value == default or name == "threads":
                continue
            yield self.but(**{name: default})
            if isinstance(value, dict):
                yield from (self.but(**{name: {k: v for k, v in value.items() if k != key}}) for key in value)
            elif isinstance(value, list) and len(value) > 1:
                yield from (self.but(**{name: value[:i] + value[i + 1 :]}) for i in range(len(value)))
            elif type(value) is int and name != "seed" and value > default:
                yield from (self.but(**{name: n}) for n in {(value + default) // 2, value - 1})

    def _fields(self):
        for field in dataclasses.fields(self):
            is_made = field.default is dataclasses.MISSING
            yield field.name, getattr(self, field.name), field.default_factory() if is_made else field.default


def kind_named(name):
    return getattr(importlib.import_module(f"tests.generated.{name}"), KINDS[name][0])


def drawn(kind, seed, count):
    """The cases of so many draws."""
    return [case for index in range(count) for case in kind.draw(np.random.default_rng([seed, index]))]


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def failure_of(case):
    try:
        case.check()
    except Exception as error:
        return error
    return None


def _origin(error):
    last = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), last.filename, last.lineno


def shrunk(case, error, seconds=120):
    """A case as simple as can be found in that time, which fails with that type of error at that line."""
    deadline = time.monotonic() + seconds
    while True:
        for candidate in case.simpler():
            if time.monotonic() > deadline:
                return case, error
            if (other := failure_of(candidate)) and _origin(other) == _origin(error):
                case, error = candidate, other
                break
        else:
            return case, error


def use_threads(threads):
    """Set the threads of this process, which TensorFlow allows only before its first operation."""
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(threads)


def assert_pass(*cases):
    """Check cases here, or if they name a number of threads, in a new process for each number."""
    for threads in Counter(case.threads for case in cases):
        group = [case for case in cases if case.threads == threads]
        if not threads:
            _check_all(group)
            continue
        command = [sys.executable, "-m", __name__, str(threads)]
        done = subprocess.run(command, input=pickle.dumps(group), cwd=ROOT, capture_output=True)
        assert not done.returncode, f"{done.stdout.decode()[-500:]}\n{done.stderr.decode()[-4000:]}"


def _check_all(cases):
    for case in cases:
        print(case, flush=True)  # in case it ends the process
        if error := failure_of(case):
            raise AssertionError(f"{case} fails: {error}") from error


if __name__ == "__main__":
    use_threads(int(sys.argv[1]))
    _check_all(pickle.load(sys.stdin.buffer))
