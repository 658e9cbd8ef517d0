"""Draws a line that works under its own launcher, with its files and a way to give it to sgang."""

import random
import shlex
from dataclasses import dataclass, field

# What a worker was given. It needs no framework, so that most of the time goes to the launchers.
WORKER = """#!/usr/bin/env python3
import json, os, socket, sys, uuid
report = {"node": socket.gethostname(), "arguments": sys.argv[1:], "cwd": os.getcwd()}
report["variables"] = dict(os.environ)
name = os.path.join(os.path.dirname(os.path.abspath(__file__)), "reports", uuid.uuid4().hex)
with open(name, "w") as file:
    json.dump(report, file)
"""
# The batch script of the real launcher exports it, as people's scripts do.
HEAD = "$HEAD_NODE"


@dataclass
class Line:
    launcher: str
    nodes: int
    per_node: int
    words: list[str] = field(default_factory=list)  # as a shell would be given them
    files: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    text: str = ""
    # Whether the line alone says how many nodes and ranks it has.
    counts_itself: bool = True
    # For a launcher that logs in: the files and words with this cluster's names for the hosts.
    hosts: tuple[str, ...] = ()
    way: str = ""

    @property
    def on_each_node(self) -> bool:
        return self.launcher in ("torchrun", "accelerate")


class Draw(random.Random):
    def maybe(self, chance: float, *words: str) -> list[str]:
        return list(words) if self.random() < chance else []

    def option(self, name: str, value: object, shortest: int = 0) -> list[str]:
        """In one of the spellings that argparse takes."""
        if shortest and self.random() < 0.25:
            name = name[: self.randint(shortest, len(name))]
        return self.choice([[f"--{name}={value}"], [f"--{name}", str(value)]])

    def arguments(self) -> list[str]:
        words = ["--lr", "3e-4", "a b", "", "--nnodes=7", "-np", "it's", "*", "é", "x=y;z"]
        return [shlex.quote(word) for word in self.sample(words, self.randint(0, 3))]

    def mixed(self, options: list[list[str]]) -> list[str]:
        self.shuffle(options)
        return [word for option in options for word in option]


def torchrun(draw: Draw, line: Line, port: int) -> None:
    def option(name: str, value: object, shortest: int = 0) -> list[str]:
        return draw.option(name.replace("_", draw.choice("_-")), value, shortest)

    program = draw.choice(
        [["torchrun"]] * 4
        + [["python", "-m", "torch.distributed.run"], ["python3", "-um", "torch.distributed.run"]]
        + [["python", "-m", "torch.distributed.launch", *draw.maybe(0.5, "--use_env")]]
    )
    options = [option("nproc_per_node", line.per_node, 14)]
    if draw.random() < 0.1:
        options, line.env["PET_NPROC_PER_NODE"] = [], str(line.per_node)
    wiring = draw.choice(["static", "static", "c10d", "standalone"])
    if wiring == "standalone":
        options.append([draw.choice(["--standalone", "--standal"])])
        line.counts_itself = line.nodes == 1
    elif line.nodes > 1 or draw.random() < 0.5:
        options.append(option("nnodes", line.nodes, 4))
        if wiring == "c10d":
            options += [option("rdzv_backend", "c10d"), option("rdzv_endpoint", f"{HEAD}:{port}")]
            options.append(option("rdzv_id", "run7"))
        else:
            options += [option("node_rank", "$SLURM_NODEID"), option("master_addr", HEAD)]
            options.append(option("master_port", port))
    extras = [
        option("role", "trainer"),
        option("max_restarts", 2),
        option("monitor_interval", 0.05),
        option("tee", 3),
        option("redirects", 3) + option("log_dir", "logs"),
        option("start_method", "fork"),
        ["--virtual-local-rank"],
    ]
    options += draw.sample(extras, draw.choice([0, 0, 1, 2]))
    target = [["worker.py"], ["-m", "worker"], ["--run_path", "./worker.py"]]
    if "torch.distributed.launch" not in program or "--use_env" in program:
        target.append(["--no_python", "./worker.py"])
    else:
        target.pop()
    line.words = [*program, *draw.mixed(options), *draw.choice(target), *draw.arguments()]


def accelerate(draw: Draw, line: Line, port: int) -> None:
    line.per_node = max(line.per_node, 3 - line.nodes)
    kind = draw.choice(["MULTI_GPU", "MULTI_GPU", "FSDP", "DEEPSPEED"])
    saved: dict[str, object] = {"compute_environment": "LOCAL_MACHINE", "use_cpu": "false"}
    saved |= {"distributed_type": kind, "machine_rank": 0}
    if kind == "FSDP":
        saved["fsdp_config"] = "{fsdp_version: 2, fsdp_auto_wrap_policy: SIZE_BASED_WRAP}"
    if kind == "DEEPSPEED":
        saved["deepspeed_config"] = "{zero_stage: 2, deepspeed_multinode_launcher: standard}"
    where = draw.choice(["option", "default"] + ["nowhere"] * (kind == "MULTI_GPU"))
    options = [["--multi_gpu"]] if where == "nowhere" else []
    settings = {"num_processes": line.nodes * line.per_node, "num_machines": line.nodes}
    for name, value in (settings | {"mixed_precision": draw.choice(["fp16", "no"])}).items():
        if where == "nowhere" or draw.random() < 0.4:
            options.append(draw.option(name, value))
            saved[name] = 1 if name in settings else "'no'"
        else:
            saved[name] = f"'{value}'" if name == "mixed_precision" else value
    options.append(draw.option("main_process_port", port))
    if line.nodes > 1:
        options += [draw.option("machine_rank", "$SLURM_NODEID")]
        options += [draw.option("main_process_ip", HEAD)]
    extras = [["--debug"], ["--dynamo_backend", "eager"], ["--gradient_accumulation_steps", "4"]]
    options += draw.sample(extras, draw.randint(0, 1))
    text = "".join(f"{name}: {value}\n" for name, value in saved.items())
    if where == "option":
        options.append(draw.option("config_file", "settings.yaml"))
        line.files["settings.yaml"] = text
    elif where == "default":
        line.files["hub/accelerate/default_config.yaml"] = text
    program = draw.choice(["accelerate launch"] * 3 + ["python -m accelerate.commands.launch"])
    target = draw.choice([["worker.py"], ["-m", "worker"]])
    # It fails on an empty first argument.
    line.words = [*program.split(), *draw.mixed(options), *target, "first", *draw.arguments()]


def deepspeed(draw: Draw, line: Line, port: int) -> None:
    slots = [line.per_node] * line.nodes
    options = [draw.option("master_port", port)]
    choice = draw.choice(["all", "counts", "include", "exclude"])
    if choice != "all":
        slots = [line.per_node + 1] * (line.nodes + (line.nodes == 1))
    hosts = line.hosts[: len(slots)]
    if choice == "counts":
        options += [draw.option("num_gpus", line.per_node, 5), draw.option("num_nodes", line.nodes)]
    elif choice == "include":
        numbers = ",".join(map(str, range(1, line.per_node + 1)))
        chosen = "@".join(f"{host}:{numbers}" for host in hosts[: line.nodes])
        options.append(draw.option("include", chosen, 3))
    elif choice == "exclude":
        left_out = [f"{host}:0" for host in hosts[: line.nodes]] + list(hosts[line.nodes :])
        options.append(draw.option("exclude", "@".join(left_out), 3))
    lines = [f"{host} slots={count}\n" for host, count in zip(hosts, slots, strict=True)]
    line.files["hosts"] = draw.choice(["", "# ours\n\n"]) + "".join(lines)
    options.append(draw.choice([["-H", "hosts"], draw.option("hostfile", "hosts", 5)]))
    if draw.random() < 0.5:
        line.files[".deepspeed_env"] = draw.choice(["MINE=saved\n", "MINE=$OUTER/more\nMORE=a b\n"])
    options += draw.sample([["--no_local_rank"], ["--enable_each_rank_log=logs"], [], []], 1)
    target = draw.choice([["worker.py"], ["--module", "worker"]])
    # Its login shell would take the other words apart.
    line.words = ["deepspeed", *draw.mixed(options), *target, *draw.maybe(0.6, "--lr", "3e-4")]


def horovodrun(draw: Draw, line: Line, port: int) -> None:
    hosts = line.hosts[: line.nodes]
    options = [
        [*draw.choice([["-np"], ["--num-proc"]]), str(line.nodes * line.per_node)],
        draw.maybe(0.3, "--mpi"),
    ]
    if line.nodes > 1 and draw.random() < 0.5:
        line.files["hosts"] = "".join(f"{host} slots={line.per_node}\n" for host in hosts)
        options.append(["--hostfile", "hosts"])
    else:
        options.append(["-H", ",".join(f"{host}:{line.per_node}" for host in hosts)])
    extras = [
        draw.option("fusion-threshold-mb", 32, 6),
        draw.option("cycle-time-ms", 2.5, 5),
        [*draw.option("timeline-filename", "t.json"), "--timeline-mark-cycles"],
        ["--autotune", "--autotune-log-file", "a.csv"],
        ["--no-hierarchical-allreduce"],
        draw.option("output-filename", "logs"),
        draw.option("stall-check-warning-time-seconds", 90),
    ]
    options += draw.sample(extras, draw.randint(0, 2))
    line.words = ["horovodrun", *draw.mixed(options), "python", "worker.py", *draw.arguments()]


def mpirun(draw: Draw, line: Line, port: int) -> None:
    form = draw.choice(["list", "file", "per node", "slurm", "two programs", "uneven"])
    if form == "uneven":
        line.nodes = 2
    ranks = line.nodes * line.per_node
    hosts = line.hosts[: line.nodes]
    count = [draw.choice(["-np", "-n", "--np"]), str(ranks)]
    options = [["--allow-run-as-root"], ["--bind-to", "none"]]
    second = []
    if form == "list":
        options += [count, ["-H", ",".join(f"{host}:{line.per_node}" for host in hosts)]]
    elif form == "uneven":
        line.per_node += 1
        options.append(["--host", ",".join([f"{hosts[0]}:1", *(f"{h}:2" for h in hosts[1:])])])
        options.append(["-np", str(2 * line.nodes - 1)])
    elif form == "file":
        line.files["hosts"] = "".join(f"{host} slots={line.per_node} # a\n" for host in hosts)
        options += [draw.maybe(0.5, *count), [draw.choice(["--hostfile", "-machinefile"]), "hosts"]]
    elif form == "per node":
        each = str(line.per_node)
        options += [count, draw.choice([["-npernode", each], ["--map-by", f"ppr:{each}:node"]])]
    else:
        line.counts_itself = False
        options.append(draw.choice([count, ["-np", "$SLURM_NTASKS"], []]))
        options.append(draw.maybe(0.3, "--map-by", "node"))
        if form == "two programs" and ranks > 1:
            options[-2:] = [["-np", "1"]]
            second = [":", "-np", str(ranks - 1), "./worker.py", "second"]
    extras = [["-x", "MINE=given"], ["-x", "OUTER"], ["--mca", "btl", "^openib"], ["-wdir", "."]]
    options += draw.sample(extras, draw.randint(0, 2))
    program = draw.choice(["mpirun", "mpirun", "mpiexec", "/usr/bin/mpirun"])
    target = draw.choice([["./worker.py"], ["python3", "worker.py"]])
    line.words = [program, *draw.mixed(options), *target, *draw.arguments(), *second]


def wrap(draw: Draw, line: Line) -> None:
    """Puts the launcher somewhere in a line for bash."""
    text = " ".join(line.words)
    kinds = ["prefix", "shell", "variable", "script", "wrapper", "around", "function", "python"]
    for depth, kind in enumerate(draw.sample(kinds, draw.choice([0, 1, 1, 1, 2, 2]))):
        is_command = depth == 0
        if kind == "prefix" and is_command:
            text = (
                draw.choice(["env MINE=env", "timeout 300", "nice -n 1", "MINE=set"]) + " " + text
            )
        elif kind == "variable" and is_command:
            text = f"LAUNCH={line.words[0]}; $LAUNCH " + " ".join(line.words[1:])
        elif kind == "wrapper" and is_command:
            line.files["wrap"] = '#!/bin/sh\nexport MINE=wrapped\nexec "$@"\n'
            text = "./wrap " + text
        elif kind == "python" and is_command and line.launcher == "torchrun":
            line.files["go.py"] = "import os, sys\nos.execvp(sys.argv[1], sys.argv[1:])\n"
            text = "python go.py " + text
        elif kind == "shell":
            text = f"{draw.choice(['bash -c', 'sh -ec'])} {shlex.quote(text)}"
        elif kind == "function":
            text = f"train() {{ {text}; }}; train"
        elif kind == "script":
            start = draw.choice(
                ["", 'cd "$(dirname "${BASH_SOURCE[0]}")"\n', "export PYTHONPATH=$PWD\n"]
            )
            line.files[f"run{depth}.sh"] = f"#!/bin/bash\nset -e\n{start}{text}\n"
            text = draw.choice(["bash run{}.sh", "./run{}.sh", "source run{}.sh"]).format(depth)
        elif kind == "around":
            text = f"echo before >>marks; {text} | cat; echo after >>marks"
    line.text = text


def draw_line(seed: int, hosts: tuple[str, ...]) -> Line:
    """The same seed gives the same line for any names of hosts."""
    draw = Draw(seed)
    kinds = [torchrun] * 7 + [mpirun] * 7 + [accelerate] * 2 + [deepspeed] * 2 + [horovodrun] * 2
    fill = draw.choice(kinds)
    line = Line(fill.__name__, draw.choice([1, 2]), draw.choice([1, 2, 2, 3]), hosts=hosts)
    fill(draw, line, 20000 + seed % 10000)
    wrap(draw, line)
    ways = ["job with ranks", "step with ranks"]
    ways += ["job"] * 2 * line.counts_itself + [
        "job with nodes",
        "step with nodes",
    ] * line.on_each_node
    line.way = draw.choice(ways)
    return line
