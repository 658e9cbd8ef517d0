"""Each rank's peak memory during steps, beside ZeRO's formula, on 100 million parameters."""

import os
import re
import signal
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path

from harness import bench
from harness.workspace import MPIRUN, Workspace

HIDDEN = [2000] * 26
WIDTHS = [144, *HIDDEN, 10]
UNITS = [(inputs + 1) * outputs for inputs, outputs in pairwise(WIDTHS)]
SAMPLES = 8
MEBIBYTE = 1 << 20
# Of a parameter's 16 bytes under Adam in fp32, those that a stage shares out.
SHARED = {"allreduce": 0, "zero1": 8, "zero2": 12, "zero3": 16}


def peak_of(pid: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def measure(workspace: Workspace, strategy: str, ranks: int) -> int:
    """The most that any rank has had resident after some steps, by the kernel's count."""
    train = {"strategy": strategy, "hidden": HIDDEN, "batch": SAMPLES * ranks, "steps": 10**9}
    job = workspace.write_train_job(train=train)
    with subprocess.Popen(
        [*MPIRUN, str(ranks), "sgang", "engine", job],
        cwd=workspace.path,
        env=workspace.env,
        stderr=subprocess.PIPE,
        text=True,
    ) as mpirun:
        assert mpirun.stderr
        if not any(re.search(r"step ([3-9]|\d\d+)/", line) for line in mpirun.stderr):
            raise RuntimeError(f"{strategy} on {ranks} ranks has failed")
        children = subprocess.check_output(["pgrep", "-P", str(mpirun.pid)], text=True).split()
        peaks = [peak_of(pid) for pid in children]
        for pid in children:
            os.kill(int(pid), signal.SIGKILL)
        mpirun.communicate()
    assert len(peaks) == ranks
    return max(peaks)


def main() -> None:
    as_json = bench.arguments(__doc__).parse_args().json
    activations = 4 * SAMPLES * sum(WIDTHS)
    # Its weights and its gradient.
    largest_unit = 8 * max(UNITS)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for strategy, shared in SHARED.items():
            for ranks in (1, 2, 4):
                peak = measure(Workspace(Path(directory)), strategy, ranks)
                ours = (peak - activations - largest_unit) / MEBIBYTE
                formula = sum(UNITS) * (16 - shared + shared / ranks) / MEBIBYTE
                row = bench.compare(f"{strategy}-{ranks}", "formula", [ours], [formula], "MiB")
                rows.append(row | {"peak": peak // MEBIBYTE, "over": round(ours / formula - 1, 3)})
                bench.note(f"{row['case']}: {ours:.0f} against {formula:.0f} MiB")
    bench.report(rows, as_json)


if __name__ == "__main__":
    main()
