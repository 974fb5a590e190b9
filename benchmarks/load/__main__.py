"""python -m benchmarks.load [PART ...] [--mode one|many] [--jobs N]

It fails if a scan is lost or mixed up, or a process grows.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.load import largest, real_scans, tiny_jobs
from tests.support.backends import create_database, run_postgres

PARTS = ("jobs", "scans", "largest")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--mode", choices=("one", "many"), help="for `jobs`; both unless given")
    parser.add_argument("--jobs", type=int, default=1000)
    options = parser.parse_args()
    if not set(parts := options.parts or PARTS) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    for part in parts:
        for mode in ["one", "many"] if part == "jobs" else ["one"]:
            if part == "jobs" and options.mode not in (None, mode):
                continue
            print(f"\n## {part}, {'one machine' if mode == 'one' else 'many machines'}\n")
            with ExitStack() as stack:
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                if part == "jobs":
                    port = stack.enter_context(run_postgres()) if mode == "many" else None
                    tiny_jobs.run_benchmark(
                        directory, port and create_database(port, "jobs"), options.jobs
                    )
                else:
                    {"scans": real_scans, "largest": largest}[part].run_benchmark(directory)


main()
