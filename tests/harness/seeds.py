"""A command line that checks a range of seeds, several at once."""

import argparse
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial


def _failure_of(check: Callable[[int], object], seed: int) -> str | None:
    try:
        check(seed)
    except Exception:
        return traceback.format_exc()
    return None


def check_seeds(check: Callable[[int], object], describe: Callable[[int], object]) -> None:
    """Exits with 1 if `check` raises for any, having printed how to replay each of those."""
    parser = argparse.ArgumentParser()
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, nargs="?", help="by default, only the first")
    parser.add_argument("--parallel", type=int, default=1, metavar="N")
    arguments = parser.parse_args()
    seeds = range(arguments.first, (arguments.last or arguments.first) + 1)
    began = time.monotonic()
    failed = []
    with ProcessPoolExecutor(arguments.parallel, multiprocessing.get_context("fork")) as pool:
        for seed, failure in zip(seeds, pool.map(partial(_failure_of, check), seeds), strict=True):
            if failure is not None:
                failed.append(seed)
                print(f"FAILED seed {seed}: {describe(seed)}\n{failure}")
                print(f"replay: {sys.executable} {sys.argv[0]} {seed}\n", flush=True)
    seconds = time.monotonic() - began
    print(f"{len(seeds) - len(failed)} of {len(seeds)} seeds passed in {seconds:.0f} s")
    if failed:
        sys.exit(f"failed: {' '.join(map(str, failed))}")
