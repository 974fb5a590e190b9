"""Kills and freezes each part of a real service while scans arrive, and checks that none is lost.

python -m tests.faults [--seed N] [--short | --cycles N --pairs N] [--mode one|many] [--keep DIR]
"""

import argparse
import os
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.faults.run import plan_rounds, plan_short_rounds, run_fault_injection
from tests.support.environment import clear_settings_environment, is_isolated, isolate_command

MODES = ("one", "many")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="each fault once, mostly in pairs")
    parser.add_argument("--cycles", type=int, default=1, help="how often each fault comes alone")
    parser.add_argument("--pairs", type=int, default=24, help="rounds with two faults at once")
    parser.add_argument("--mode", choices=MODES, help="one machine or many; by default both")
    parser.add_argument("--keep", type=Path, help="a new directory for the logs and deliveries")
    options = parser.parse_args()
    if not (is_isolated() and os.getpid() == 1):
        command = isolate_command(*sys.orig_argv, own_mounts=True)
        os.execvp(command[0], command)

    clear_settings_environment()
    log, has_failed = partial(print, flush=True), False
    with tempfile.TemporaryDirectory() as temporary_directory:
        for mode in [options.mode] if options.mode else MODES:
            log(f"# Mode: {mode}. Seed: {options.seed}.")
            distributed = mode == "many"
            rng = random.Random(f"{options.seed} {distributed}")
            if options.short:
                rounds = plan_short_rounds(rng, distributed=distributed)
            else:
                rounds = plan_rounds(
                    rng,
                    distributed=distributed,
                    cycle_count=options.cycles,
                    pair_count=options.pairs,
                )
            directory = (options.keep or Path(temporary_directory)).absolute() / mode
            violations = run_fault_injection(
                directory, rng, list(rounds), distributed=distributed, log=log
            )
            log("\n".join([*violations, f"{len(violations)} violations"]))
            has_failed |= bool(violations)
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
