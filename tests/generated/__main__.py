"""`make fuzz`: checks new cases for a given time, and prints each that fails, made small."""

import argparse
import itertools
import json
import os
import secrets
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.generated import harness

# A process has one number of threads, so a run is made of many short ones.
PROCESS_SECONDS, HANG_SECONDS = 60, 600


def work(kind, seed, threads, seconds):
    """Print a line of JSON before and after each case."""
    harness.use_threads(threads)
    deadline, kind = time.monotonic() + seconds, harness.kind_named(kind)
    for index in itertools.count():
        for case in kind.draw(np.random.default_rng([*seed, index])):
            if time.monotonic() > deadline:
                return
            case = case.but(threads=threads)
            print(json.dumps({"case": repr(case)}), flush=True)
            try:
                print(json.dumps({"outcome": case.check() or "equal"}), flush=True)
            except Exception as error:
                case, error = harness.shrunk(case, error)
                print(json.dumps({"case": repr(case), "error": f"{type(error).__name__}: {error}"}))
                sys.exit(1)


def run_process(kind, seed, threads, seconds):
    """Return the count of each outcome, and a report if a case failed."""
    code = f"from tests.generated.__main__ import work; work({kind!r}, {seed}, {threads}, {seconds})"
    command = ["timeout", str(seconds + HANG_SECONDS), sys.executable, "-W", "ignore", "-c", code]
    done = subprocess.run(command, cwd=harness.ROOT, capture_output=True, text=True)
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]
    counts = Counter(f"{kind}: {line['outcome']}" for line in lines if "outcome" in line)
    if not done.returncode:
        return counts, None
    last = lines[-1] if lines else {}
    cause = last.get("error") or f"The process ended with status {done.returncode}.\n{done.stderr[-2000:]}"
    imports = f"from tests.generated.{kind} import {harness.KINDS[kind][0]}"
    return counts, f"{cause[:3000]}\n\nAs a test:\n\n    {imports}\n    assert_pass({last.get('case')})\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9))
    parser.add_argument("--kinds", nargs="+", choices=harness.KINDS, default=list(harness.KINDS))
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", ORT_DISABLE_TELEMETRY="1")
    print(f"Seed {options.seed}, for {options.minutes:g} minutes.", flush=True)
    deadline, numbers = time.monotonic() + 60 * options.minutes, itertools.count()
    turns = [kind for share in range(9) for kind in options.kinds if share < harness.KINDS[kind][1]]
    failures = []

    def keep_going(_):
        counts = Counter()
        while (left := deadline - time.monotonic()) > 0:
            seed = [options.seed, number := next(numbers)]
            threads = int(np.random.default_rng(seed).choice([2, 2, 3, 4, *range(1, 17)]))
            found, report = run_process(turns[number % len(turns)], seed, threads, min(left, PROCESS_SECONDS))
            counts += found
            if report:
                failures.append(report)
                print(report, flush=True)
        return counts

    with ThreadPoolExecutor(options.processes) as pool:
        counts = sum(pool.map(keep_going, range(options.processes)), Counter())
    for outcome, count in sorted(counts.items()):
        print(f"{count:7} {outcome}")
    sys.exit(f"{len(failures)} failed." if failures else None)


if __name__ == "__main__":
    main()
