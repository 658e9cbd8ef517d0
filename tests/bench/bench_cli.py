"""list over many records, and logs and the dashboard on a long log."""

import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

from harness import bench
from harness.cluster import Cluster
from harness.paths import SGANG
from harness.records import stamp, write_record
from harness.workspace import Workspace, wait_for

RECORDS = 10_000
WAITING = 100
RUNS = 15
THEN = 1_700_000_000
SIZES = {"5mb": 5 * 10**6, "5gb": 5 * 10**9}


def timed(workspace: Workspace, command: str, before: str = ":") -> list[float]:
    once = f"{before}; t=$EPOCHREALTIME; {command} >/dev/null || exit; echo $t $EPOCHREALTIME"
    out = workspace.run("bash", "-c", f"for ((i = 0; i < {RUNS}; i++)); do {once}; done").out
    return [1000 * (float(line.split()[1]) - float(line.split()[0])) for line in out.splitlines()]


def write_ended(cluster: Cluster, count: int) -> None:
    """Copies of the record of a real job, each with its own name."""
    job_file = cluster.write_train_job("real", {"replicas": 2})
    cluster.run("sgang", "submit", "--wait", job_file)
    real = Path(cluster.get("real")["record"])
    job, status = (json.loads((real / name).read_text()) for name in ("job.json", "status.json"))
    owner = (real / "owner.json").read_text()
    cluster.run("sgang", "delete", "real")
    for i in range(count):
        record = write_record(cluster.path / "home", f"sweep-{i}", THEN + i)
        job["id"], job["job"]["name"] = f"sweep-{i}/{record.name}", f"sweep-{i}"
        (record / "owner.json").write_text(owner)
        for name, content in (("job.json", job), ("status.json", status)):
            (record / name).write_text(json.dumps(content, separators=(",", ":")))


def against_squeue(cluster: Cluster, case: str, command: str, before: str = ":") -> bench.Row:
    (cluster.path / "calls").write_text("")
    spies = cluster.path_with("bin")
    out = cluster.run("bash", "-c", f"{before}; sgang list --json", env=spies).out
    assert len(json.loads(out)) == RECORDS
    squeue = statistics.median(timed(cluster, "squeue"))
    return bench.compare(
        case,
        "3 x squeue + 200 ms",
        timed(cluster, command, before),
        [3 * squeue + 200],
        "ms",
        squeue_ms=round(squeue, 1),
        slurm_calls=len((cluster.path / "calls").read_text()),
    )


def listing(cluster: Cluster) -> list[bench.Row]:
    write_ended(cluster, RECORDS - WAITING)
    held = [
        cluster.write_job(f"held-{i}", command="true", slurm={"hold": True}) for i in range(WAITING)
    ]
    cluster.run("sgang", "submit", *held, seconds=600)
    for name in ("sacct", "scontrol", "sinfo", "squeue"):
        cluster.write_program(f"bin/{name}", f'#!/bin/sh\necho >>calls\nexec /usr/bin/{name} "$@"')
    os.sync()
    rows = [
        against_squeue(cluster, "list-first-time", "sgang list", "rm -rf home/index"),
        against_squeue(cluster, "list", "sgang list"),
        against_squeue(cluster, "list-json", "sgang list --json"),
    ]
    tasks = 1000 - WAITING
    for i in range(tasks):
        shutil.rmtree(cluster.path / f"home/jobs/sweep-{i}")
    array = cluster.write_job("array", command="true", slurm={"hold": True, "array": f"1-{tasks}"})
    cluster.run("sgang", "submit", array, seconds=600)
    return [*rows, against_squeue(cluster, "list-1000-waiting", "sgang list")]


def write_long_log(home: Path, name: str, size: int) -> None:
    """Of four ranks, in a job that seems to be running still."""
    ahead = int(1000 * (time.time() + 86400))
    record = write_record(home, name, THEN, state="Running", heartbeat_ms=ahead, boot_id="other")
    for rank in range(4):
        with (record / "logs" / f"worker-{rank}.{rank + 1}.log").open("w") as log:
            for second in range(size // 4 // 125_000):
                log.write(f"{stamp(THEN + second)} {'step 1: loss 0.5':99}\n" * 1000)


def peak_mib(pid: int) -> float:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) / 1024


def following(workspace: Workspace, name: str) -> float:
    """Once it has passed on the whole log."""
    command = [str(SGANG), "logs", "-f", name]
    with subprocess.Popen(command, env=workspace.env, stdout=subprocess.DEVNULL) as logs:
        counters = Path(f"/proc/{logs.pid}/io")
        wait_for(lambda: int(counters.read_text().split()[1]) >= SIZES[name], "the log", 900)
        peak = peak_mib(logs.pid)
        logs.terminate()
    return peak


def serving(workspace: Workspace, name: str) -> float:
    """After each of its pages has been asked for 20 times, and a search has found nothing."""
    command = [str(SGANG), "dashboard", "--json"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, env=workspace.env, stdout=subprocess.PIPE) as server:
        assert server.stdout
        url = json.loads(server.stdout.readline())["url"]
        pages = ["jobs", f"job?name={name}", f"logs?name={name}&lines=2000"]
        for page in [*pages * 20, f"logs?name={name}&search=absent"]:
            direct.open(f"{url}api/{page}").read()
        peak = peak_mib(server.pid)
        server.terminate()
    return peak


def long_logs(workspace: Workspace) -> list[bench.Row]:
    for name, size in SIZES.items():
        write_long_log(workspace.path / "home", name, size)
    os.sync()
    last_second = {name: stamp(THEN + size // 500_000 - 1) for name, size in SIZES.items()}
    measures: dict[str, tuple[str, Callable[[str], list[float]]]] = {
        "logs-tail": ("ms", lambda name: timed(workspace, f"sgang logs -t 10 {name}")),
        "logs-since": (
            "ms",
            lambda n: timed(workspace, f"sgang logs --since {last_second[n]} {n}"),
        ),
        "logs-follow": ("MiB", lambda name: [following(workspace, name)]),
        "dashboard": ("MiB", lambda name: [serving(workspace, name)]),
    }
    return [
        bench.compare(f"{case}-5gb", "the same on 5 MB", measure("5gb"), measure("5mb"), unit)
        for case, (unit, measure) in measures.items()
    ]


def main() -> None:
    options = bench.arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as directory:
        with Cluster(Path(directory), "--nodes", 1) as cluster:
            rows = listing(cluster)
        rows += long_logs(Workspace(Path(directory)))
    bench.report(rows, options.json)


if __name__ == "__main__":
    main()
