"""Runs the benchmarks, then writes their results, the page of figures and the README's tables.

python -m benchmarks [--jobs N] [NAME ...]
torchrun --nproc-per-node 8 -m benchmarks --output my-results [NAME ...]
"""

import argparse
import multiprocessing
import os
from pathlib import Path

from .jobs import VARIABLE
from .page import section
from .results import DOCS, NAMES, measure, stored, write_pages


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--output", type=Path, default=DOCS)
    parser.add_argument("--page-only", action="store_true", help="use the stored results")
    parser.add_argument("--show", action="store_true", help="print the stored results, whole")
    parser.add_argument(
        "--jobs", type=int, default=1, help="rows to prepare at once; one is timed at a time"
    )
    arguments = parser.parse_args()
    if arguments.jobs < 1 or (arguments.jobs > 1 and "RANK" in os.environ):
        parser.error("--jobs must be 1 or more, and under torchrun 1.")
    os.environ[VARIABLE] = str(arguments.jobs)
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(
            f"no benchmark is called {', '.join(unknown)}. Choose from {', '.join(NAMES)}."
        )

    if arguments.show:
        results = stored(arguments.output)
        for name in arguments.names or results:
            print(section(name, results[name]) if name in results else f"{name} has no figures.")
        return

    failed = []
    for name in () if arguments.page_only else arguments.names or NAMES:
        # A process each, because the profiler slows every later launch in its process.
        process = multiprocessing.get_context("spawn").Process(
            target=measure, args=(name, arguments.output)
        )
        process.start()
        process.join()
        if process.exitcode != 0:
            failed.append(name)
    if os.environ.get("RANK", "0") == "0":
        print(f"Wrote {write_pages(arguments.output)}")
    if failed:
        parser.exit(1, f"Not measured, see above: {', '.join(failed)}\n")


if __name__ == "__main__":
    main()
