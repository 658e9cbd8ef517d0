"""Runs the stages of `./dev gpu-check`. One that fails does not stop the next."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
REPORT = TESTS.parent / "build/gpu-check.txt"
SECONDS = 570
PYTEST = [sys.executable, "-m", "pytest", "-v", "-ra", "--tb=short", "-p", "no:cacheprovider"]


def stages(folder: Path) -> dict[str, list[str]]:
    def tests(name: str) -> list[str]:
        return [*PYTEST, f"--basetemp={folder / name}", str(TESTS / f"gpu/test_{name}.py")]

    return {
        "machine": ["nvidia-smi"],
        "kernels": [str(folder / "sgang/tests/gpu/gpu-check")],
        **{name: tests(name) for name in ("engine", "recovery", "pytorch", "rescue")},
        "bench": [sys.executable, str(TESTS / "bench/bench_gpu.py")],
    }


def pips_libraries() -> list[Path]:
    """pip puts NCCL, cuDNN and cuBLAS where the loader does not look."""
    found = importlib.util.find_spec("nvidia")
    roots = found.submodule_search_locations if found else None
    return [library for root in roots or () for library in sorted(Path(root).glob("*/lib"))]


def environment(folder: Path) -> dict[str, str]:
    def joined(*paths: Path | str | None) -> str:
        return os.pathsep.join(str(path) for path in paths if path)

    return os.environ | {
        "SGANG_BUILD": str(folder / "sgang"),
        "PATH": joined(folder / "slurm/bin", os.environ["PATH"]),
        "PYTHONPATH": joined(TESTS, folder / "python", os.environ.get("PYTHONPATH")),
        "LD_LIBRARY_PATH": joined(os.environ.get("LD_LIBRARY_PATH"), *pips_libraries()),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
    }


def run(command: list[str], env: dict[str, str], say: Callable[[str], None]) -> str:
    """Returns what came of it."""
    with subprocess.Popen(
        ["timeout", "--kill-after=10", str(SECONDS), *command],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            say(line.rstrip("\n"))
    late = process.returncode in (124, 128 + signal.SIGKILL)
    return "ok" if process.returncode == 0 else "TIMED OUT" if late else "FAILED"


def main() -> int:
    folder = Path(sys.argv[1]).absolute()
    known = stages(folder)
    parser = argparse.ArgumentParser("./dev gpu-check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(known))
    parser.add_argument("--rehearse", action="store_true", help="run the jobs on CPUs")
    options = parser.parse_args(sys.argv[2:])
    if unknown := set(options.stages) - set(known):
        parser.error(f"there is no stage {', '.join(unknown)}; they are {', '.join(known)}")
    env = environment(folder) | {"SGANG_TEST_GPUS": "0" if options.rehearse else "1"}
    if options.rehearse:
        known = {name: command for name, command in known.items() if "pytest" in command}
    verdicts = {}
    with REPORT.open("w", buffering=1) as report:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=report)

        for name in [name for name in options.stages or known if name in known]:
            say(f"\n## {name}")
            began = time.monotonic()
            verdicts[name] = run(known[name], env, say), time.monotonic() - began
        say("\n## summary")
        for name, (verdict, seconds) in verdicts.items():
            say(f"{name:10}{verdict:10}{seconds:4.0f} s")
    print(f"The report is {REPORT}.")
    return int(any(verdict != "ok" for verdict, _ in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
