"""The time from the command to the first finished collective, on two nodes."""

import re
import shlex
import tempfile
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from harness import bench
from harness.cluster import Cluster
from harness.paths import BUILD, FASHION
from harness.workspace import Argument, wait_for, write_data

SCRIPT = Path(__file__).parent / "pytorch_launch.py"
PMIX = BUILD / "tests/bench-pmix"


def launch(cluster: Cluster, *command: Argument) -> tuple[float, str]:
    """When it started, on an idle cluster, and its output."""
    wait_for(lambda: not cluster.run("squeue", "--noheader").out, "an empty queue")
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0"}
    line = "echo $EPOCHREALTIME; exec " + shlex.join(map(str, command))
    start, output = cluster.run("bash", "-c", line, env=settings).out.split("\n", 1)
    return float(start), output


def until_reduced(cluster: Cluster, *command: Argument) -> float:
    start, output = launch(cluster, *command)
    first, second = map(float, re.findall(r"reduced at ([\d.]+)", output))
    return 1000 * (max(first, second) - start)


def torchrun(cluster: Cluster) -> float:
    """A static rendezvous at a fixed address, which is its quickest."""
    options = "--nnodes=2 --node-rank=$SLURM_NODEID --master-addr=n1 --master-port=29500"
    line = f'exec "$0" -m torch.distributed.run {options} "$1"'
    return until_reduced(
        cluster, "srun", "-w", "n1,n2", "sh", "-c", line, bench.peer_python(), SCRIPT
    )


def engine(cluster: Cluster, data: Path) -> float:
    """To the end of the first training step, with the data checked and loaded."""
    job = cluster.write_job(roles={"worker": {"nodes": 2}}, train={"data": str(data), "steps": 1})
    start, _ = launch(cluster, "sgang", "run", job, "--fresh")
    logs = Path(cluster.get()["record"]).glob("logs/worker-*")
    [stamp] = re.findall(r"(\S+) step 1/1:", "".join(path.read_text() for path in logs))
    return 1000 * (datetime.fromisoformat(stamp).timestamp() - start)


def in_turns(rounds: int, *sides: Callable[[], float]) -> list[list[float]]:
    """The first round warms the caches."""
    times = [[side() for side in sides] for _ in range(rounds + 1)]
    return [list(column) for column in zip(*times[1:], strict=True)]


def main() -> None:
    options = bench.arguments(__doc__).parse_args()
    python = bench.peer_python()
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(Path(directory), "--nodes", 2) as cluster,
    ):
        as_job = cluster.write_job(
            "pmix", roles={"worker": {"nodes": 2}}, framework="mpi", command=[str(PMIX)]
        )
        ours, supervised, bare = in_turns(
            15,
            lambda: until_reduced(cluster, "sgang", "run", "-N2", "--mpi=pmix", PMIX),
            lambda: until_reduced(cluster, "sgang", "run", as_job),
            lambda: until_reduced(cluster, "srun", "-N2", "--mpi=pmix", PMIX),
        )
        write_data(cluster.path / "small", side=28)
        script, small, fashion, theirs = in_turns(
            7,
            lambda: until_reduced(
                cluster, "sgang", "run", "-N2", "--framework=pytorch", python, SCRIPT
            ),
            lambda: engine(cluster, cluster.path / "small"),
            lambda: engine(cluster, FASHION),
            lambda: torchrun(cluster),
        )
    rows = [
        bench.compare("overhead", "srun", ours, bare, "ms", target=0.7),
        bench.compare("overhead-job-file", "srun", supervised, bare, "ms"),
        bench.compare("pytorch", "srun with torchrun", script, theirs, "ms", target=1.3),
        bench.compare("engine", "srun with torchrun", small, theirs, "ms", target=10),
        bench.compare("engine-fashion-mnist", "srun with torchrun", fashion, theirs, "ms"),
    ]
    bench.report(rows, options.json)


if __name__ == "__main__":
    main()
