"""Drawn lines under their own launchers and under sgang. LAUNCH_SEEDS=7 or 1-50 chooses others."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.cluster import Cluster
from harness.launch_lines import WORKER, draw_line

ENVIRONMENTS = Path(os.environ["SGANG_ENVIRONMENTS"])
FIRST, _, LAST = os.environ.get("LAUNCH_SEEDS", "1-200").partition("-")
SEEDS = range(int(FIRST), int(LAST or FIRST) + 1)
OURS, THEIRS = ("n1", "n2"), ("gpu-a", "gpu-b")

# Where the real launcher sets one of these, sgang must set the same.
PLACE = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|CROSS_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME|TORCH_NCCL_.*"
    r"|TORCHELASTIC_(RESTART_COUNT|MAX_RESTARTS)|HOROVOD_(LOCAL_|CROSS_)?(RANK|SIZE)"
    r"|OMPI_COMM_WORLD_(LOCAL_)?(RANK|SIZE)|OMPI_MCA_btl|PMI_(RANK|SIZE)"
)
# And of these it must set no more.
SETTINGS = re.compile(
    r"MINE|MORE|OUTER|ACCELERATE_.*|FSDP_.*"
    r"|HOROVOD_(FUSION|CYCLE|TIMELINE|AUTOTUNE|HIERARCHICAL|STALL).*"
)

# The sandbox has no sshd, so the real launchers log in through Slurm.
SSH = """#!/bin/bash
host=
while [[ $1 == -* || -z $host ]]; do
  if [[ $1 == -* ]]; then shift 2; else host=$1; shift; fi
done
exec srun --overlap --mpi=none -Q -N1 -n1 -w "$host" bash -c "$*"
"""
PDSH = """#!/bin/bash
IFS=, read -ra hosts <<<"$5"
shift 5
line=$*
for n in "${!hosts[@]}"; do ssh "${hosts[n]}" "${line//%n/$n}" & done
wait
"""


def run_line(cluster, line, folder, own_launcher):
    """Gives the result, the workers' reports, and what the commands around the launcher wrote."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "reports").mkdir(parents=True)
    for name, text in {**line.files, "worker.py": WORKER}.items():
        cluster.write_program(folder / name, text)
    tools = ENVIRONMENTS / ("horovod" if line.launcher == "horovodrun" else "frameworks") / "bin"
    folders = [tools, ENVIRONMENTS / "pytorch/bin"] if line.launcher != "mpirun" else []
    env = {"OUTER": "outer", "HF_HOME": str(folder / "hub"), "DS_ACCELERATOR": "cpu", **line.env}
    env |= cluster.path_with(*folders, *["logins"] * own_launcher)
    head = "export HEAD_NODE=$(scontrol show hostnames | head -1)"

    nodes, each = line.nodes, line.per_node
    by_node = line.on_each_node and (own_launcher or line.way.endswith("nodes"))
    if own_launcher or line.way.startswith("step"):
        start = "sgang run" if not own_launcher else "srun" if line.on_each_node else ""
        shape = ["--ntasks-per-node=1", f"-c{each}"] if by_node else [f"--ntasks-per-node={each}"]
        script = f'cd {folder}; {head}; {start} bash -c "$0"'
        command = ["salloc", "-Q", f"-N{nodes}", f"-n{nodes * (1 if by_node else each)}", *shape]
        command += ["-w", ",".join(OURS[:nodes])]
        command += ["bash", "-c", script, line.text]
    else:
        role = {"nodes": nodes} | ({"per_node": 1, "cpus": each} if by_node else {"per_node": each})
        job = {"name": folder.name, "command": line.text, "setup": head}
        job |= {} if line.way == "job" else {"roles": {"worker": role}}
        job["env"] = line.env
        (folder / "job.yaml").write_text(json.dumps(job))
        command = ["sgang", "submit", "--wait", "--fresh", folder / "job.yaml"]
    result = cluster.run("timeout", "100", *command, env=env, status=None)
    cluster.run("scancel", "--me")
    reports = [json.loads(path.read_text()) for path in (folder / "reports").iterdir()]
    marks = folder / "marks"
    return result, reports, sorted(marks.read_text().split()) if marks.exists() else []


def workers(reports, names):
    """By world and node, whatever those are called."""
    worlds = {}
    for report in reports:
        variables = report["variables"]
        seen = {n: v for n, v in variables.items() if n in names or SETTINGS.fullmatch(n)}
        world = variables["MASTER_ADDR"] + variables["MASTER_PORT"] if "RANK" in names else ""
        # Each node has a localhost of its own.
        world += report["node"] if world.startswith(("localhost", "127.")) else ""
        worker = json.dumps([sorted(seen.items()), report["arguments"], report["cwd"]])
        worlds.setdefault(world, {}).setdefault(report["node"], []).append(worker)
    return sorted(sorted(map(sorted, nodes.values())) for nodes in worlds.values())


def compare(cluster, seed):
    """Gives "same", or "refused" or "differs" with the reason."""
    line, folder = draw_line(seed, OURS), cluster.path / f"line{seed}"
    result, wanted, wanted_marks = run_line(cluster, line, folder, True)
    about = f"seed {seed}, {line.way} of {line.nodes} x {line.per_node}: {line.text}"
    if result.status != 0 or not wanted:
        return f"differs: {about}\nfails under its own launcher\n{result.out}{result.err}"
    # A job file is written before Slurm chooses, and often for another cluster.
    line = draw_line(seed, THEIRS if line.way.startswith("job") else OURS)
    result, got, marks = run_line(cluster, line, folder, False)
    said = (result.out + result.err)[-1500:]
    if result.status == 2 and not got:
        return f"refused: {about}\n{said}"
    names = {name for name in wanted[0]["variables"] if PLACE.fullmatch(name)}
    names |= {"TORCHELASTIC_RUN_ID"} if "run7" in " ".join(line.words) else set()
    if result.status != 0 or marks != wanted_marks:
        return f"differs: {about}\nstatus {result.status}, {marks} for {wanted_marks}\n{said}"
    if workers(got, names) != workers(wanted, names):
        return f"differs: {about}\nours   {workers(got, names)}\ntheirs {workers(wanted, names)}"
    return "same"


def compare_all(path, seeds):
    path.mkdir()
    outcomes = []
    with Cluster(path, "--nodes", 2, "--gpus", 4) as cluster:
        cluster.write_program("logins/ssh", SSH)
        cluster.write_program("logins/pdsh", PDSH)
        for seed in seeds:
            outcomes.append(compare(cluster, seed))
            if outcomes[-1] != "same":
                print(outcomes[-1], flush=True)
    return outcomes


def test_a_line_gives_the_workers_that_its_own_launcher_gives(tmp_path, capsys):
    parts = 3
    with capsys.disabled(), ThreadPoolExecutor(parts) as pool:
        runs = [pool.submit(compare_all, tmp_path / str(i), SEEDS[i::parts]) for i in range(parts)]
        kinds = [outcome.split(":")[0] for run in runs for outcome in run.result()]
        print(f"\nof {len(kinds)} lines, sgang refuses {kinds.count('refused')}")
    assert kinds.count("differs") == 0
    assert kinds.count("refused") < 0.05 * len(kinds)
