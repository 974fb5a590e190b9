"""Damaged exports through the reader, under a cap on memory and time.

python -m tests.mutation [--cases N] [--first SEED]
"""
# ruff: noqa: T201

import argparse
import faulthandler
import random
import resource
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

from tests.mutation import trials

_MAX_BYTES = 2**30
_MAX_SECONDS = 120  # a case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=30_000)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    warnings.filterwarnings("error", module="oncontour")
    faulthandler.enable()
    outcomes, faults = defaultdict(Counter), 0
    with tempfile.TemporaryDirectory() as scratch_directory:
        for seed in range(options.first, options.first + options.cases):
            print(seed, end="\r", file=sys.stderr)  # the last one shown is the one that crashed
            faulthandler.dump_traceback_later(_MAX_SECONDS, exit=True)
            rng = random.Random(seed)
            case = trials.draw_case(rng, Path(scratch_directory))
            try:
                outcome = case.get_outcome()
            except Exception as error:
                outcome, faults = "FAULT", faults + 1
                print(f"{error!r:.200} | seed {seed}: {case.subject}, {case.description}")
            outcomes[case.subject][outcome] += 1
    for subject, counts in sorted(outcomes.items()):
        print(f"{subject}:", ", ".join(f"{n} {name}" for name, n in sorted(counts.items())))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{options.cases} cases, {faults} faults, at most {peak_mb} MB")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
