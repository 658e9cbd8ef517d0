"""What a job takes from the launchers in its command, before anything is submitted."""

import json
import re

import pytest

from harness.manifests import job, pods, translate, write

TORCHRUN = "torchrun --nproc-per-node 2 t.py"
MPIRUN = "mpirun -np 2 t"


def role(**keys):
    return {"roles": {"worker": keys}}


def outcome(workspace, command, env=None, **keys):
    """As "per-rank 4 = 2 x 2, gpus 1", or the cause of a refusal, which must come with a line."""
    file = workspace.write_job(command=command, **keys)
    result = workspace.run("sgang", "render", "--json", file, status=None, env=env)
    if result.status != 0:
        assert re.match(r"job\.yaml:\d+:\d+: ", result.err), result.err
        return result.err
    rendered = json.loads(result.out)["job"]
    worker = rendered["roles"]["worker"]
    placed = f" = {worker['nodes']} x {worker['per_node']}" if "nodes" in worker else ""
    return f"{rendered['launch']} {worker['replicas']}{placed}, gpus {worker['gpus']}"


def check(workspace, cases, env=None, **keys):
    got = {line: outcome(workspace, line, env, **keys) for line in cases}
    assert not {line: said for line, said in got.items() if cases[line] not in said}


def test_a_launcher_is_found_wherever_the_text_starts_it(workspace):
    workspace.write_program("wrap", '#!/bin/sh\nexport A=1\nexec "$@"\n')
    workspace.write_program("sub/inner.sh", 'torchrun --nproc-per-node "${1:-9}" t.py\n')
    workspace.write_program("sub/outer", '#!/bin/bash\nbash "$(dirname "$0")/inner.sh" "$@"\n')
    workspace.write_program("env.sh", "GPUS=2\n")
    wrappers = "timeout -k 1 9,uv run,conda run -n a,nice,env -u A,/usr/bin/time -v,./wrap,unknown"
    lines = [
        *(f"{wrapper} {TORCHRUN}" for wrapper in wrappers.split(",")),
        *(f'L="{TORCHRUN}"; {use}' for use in ("$L a", "eval $L", 'C="$L a"; bash -c "$C"')),
        f'L=({TORCHRUN}); "${{L[@]}}"',
        f'bash -c "{TORCHRUN}"',
        """bash -c 'torchrun --nproc-per-node $1 t.py' name 2""",
        "sub/outer 2",
        "cd sub && sh -e inner.sh 2",
        "source env.sh; torchrun --nproc-per-node $GPUS t.py",
        "torchrun --nproc-per-node ${NOT_SET:-2} t.py",
        "torchrun --nproc-per-node $EXPORTED t.py",
        "A='--nnodes 1\n --nproc-per-node 2'; torchrun $A t.py",
        "$PYTHON -m torch.distributed.run --nproc-per-node 2 t.py",
        "python -W ignore -um torch.distributed.launch --nproc_per_node=2 t.py",
    ]
    check(workspace, dict.fromkeys(lines, "per-rank 2 = 1 x 2"), {"EXPORTED": "2"})
    assert outcome(workspace, ["bash", "-c", TORCHRUN]).startswith("per-rank 2 = 1 x 2")


def test_what_only_looks_like_a_launch_changes_nothing(workspace):
    workspace.write_program("t.py", f'"""\n{TORCHRUN}\n"""\n')
    workspace.write_program("either.sh", f'if [ -n "$A" ]; then python t.py; else {MPIRUN}; fi\n')
    workspace.write_program("early.sh", f"if [ -e a ]; then python t.py; exit; fi\n{MPIRUN}\n")
    workspace.write_program("first.sh", f'if [ "$RANK" = 0 ]; then {MPIRUN}; fi\n')
    workspace.write_program("unused.sh", f"f() {{ {MPIRUN}; }}\npython t.py\n")
    workspace.write_program("maybe.sh", f'if [ "$A" ]; then {MPIRUN}; exit; fi\npython t.py\n')
    workspace.write_program("then.sh", f'python t.py\n[ "$A" ] && {TORCHRUN}\n')
    workspace.write_program("farm.sh", f"{MPIRUN} shard-$SLURM_PROCID\n")
    workspace.write_program("sweep.sh", "torchrun --standalone --nproc_per_node=1 t.py\n")
    workspace.write_program("self.sh", 'if [ "$SLURM_PROCID" ]; then exec ./t; fi\nsrun sh $0\n')
    lines = [
        "python t.py mpirun -np 2 a",
        *(f"bash {name}.sh" for name in ("maybe", "then", "farm", "sweep", "self")),
        f'L="{TORCHRUN}"; echo $L; which mpirun; command -v mpirun; mpirun --version',
        *(
            "python t.py",
            "python t.py --launcher deepspeed --num_gpus 2 a",
            "pip install deepspeed",
        ),
        *(f"bash {name}.sh" for name in ("either", "early", "first", "unused")),
        "nice torchrun --nnodes $WORLD_SIZE --node-rank $RANK --nproc-per-node 2 t.py; rm a",
    ]
    check(workspace, dict.fromkeys(lines, "per-rank 3,"), **role(replicas=3))


def test_the_command_runs_in_every_rank_only_where_that_makes_no_difference(workspace):
    workspace.write_program("prepare.sh", "python download.py\n")
    repeated = [
        *('eval "./prepare"', "command rm -r out", 'trap "rm -r out" EXIT', "nvcc a.cu"),
        *("sed -i.bak s/a/b/ c", "sort -o a a", "A=$(git pull)", "tar xf a", "echo a >>list"),
        "python -c 'import data; data.prepare()'",
        *("A=$(python -c 'import data; data.prepare()')", "shuf all -o some"),
        *("A=$RANDOM", "A=run-$$", "A=$(python -c 'import uuid; print(uuid.uuid4())')"),
        *("B=$(date); A=${B%% *}", "A=${OUT:-$(date)}", "B=$(date); export B", "MASTER_PORT=$$"),
    ]
    harmless = [
        *("git rev-parse HEAD", "python -m pip list", "scontrol show job", "rocm-smi; ldconfig"),
        *("A=$(echo 4/2 | bc)", "source $(poetry env info -p)/bin/activate", "nvcc --version"),
        *("python -c 'import torch; print(torch.__version__)'", "lsb_release -a; gcc -v"),
        "export TRITON_CACHE_DIR=$(mktemp -d) NCCL_DEBUG_FILE=$(hostname).log",
        "S=$(date +%s); echo $(($(date +%s) - S))",
    ]
    cases = {f"{one}; {TORCHRUN} $A": "per-node 2" for one in repeated}
    cases |= {f"{one}; {TORCHRUN} $A": "per-rank 2" for one in harmless}
    for after in ("| sort", "| tee log", ">log", ">& log", "| awk '{n++} END {print n}'"):
        cases |= {f"{TORCHRUN} {after}": "per-node 2", f"{MPIRUN} {after}": "once 2"}
    for after in ("| awk '{print $2}' >&2", "2>&1 | grep -v a | tee -a log >/dev/null"):
        cases |= {f"{TORCHRUN} {after}": "per-rank 2", f"{MPIRUN} {after}": "once 2"}
    cases |= {
        "torchrun --nproc-per-node 2 --master_port $(shuf -i 1-9) t.py": "per-rank 2",
        f"cd a && export A=$(nproc) && module load c && {MPIRUN}": "per-rank 2",
        f"echo start; {MPIRUN}": "once 2",
        "mpirun -H a,b -x MASTER_ADDR=$HOSTNAME t": "once 2",
        "source prepare.sh && deepspeed --num_gpus 2 t.py": "once 2",
        f"{MPIRUN}; exit 0": "once 2",
        f"OUT=$({MPIRUN})": "once 2",
        f"nice {MPIRUN}": "once 2",
        "horovodrun -np 2 t\nrm -r a": "once 2",
        "pip install a; deepspeed --num_gpus 2 t.py": "once 2",
        "./prepare && mpirun -np 1 t >log": "per-rank 1",
        f"PYTHONPATH=. timeout 9 {TORCHRUN}": "per-node 2",
        f"apptainer exec --nv -B /a x.sif {TORCHRUN}": "per-node 2",
    }
    check(workspace, cases)


def test_a_second_launch_is_left_to_the_launcher(workspace):
    again = [
        *("@ && @", "@\n@", "for a in 1 2; do @; done", "until @; do :; done", "f() { @; }; f; f"),
        *("if a=1; then @; else :; fi; @", "case a in a) @; @;; esac", "(@) || @"),
    ]
    once = [
        *("if a=1; then @; elif a=2; then @; else @; fi", "case a in a) @;; *) @;; esac"),
        *("f() { @; }; f", "for a in 1 2; do echo $a; done; @"),
    ]
    cases = {one.replace("@", TORCHRUN): "per-node 2" for one in again}
    cases |= {one.replace("@", MPIRUN): "once 2" for one in again}
    cases |= {one.replace("@", TORCHRUN): "per-rank 2" for one in once}
    check(workspace, cases | {"mpirun -np 2 a; mpirun -np 6 b": "once 6"})
    either = f"if a; then torchrun --nnodes 2 t.py; else {TORCHRUN}; fi"
    assert outcome(workspace, either) == "per-rank 1, gpus 0"


def test_a_launcher_that_would_start_unseen_is_refused_where_it_needs_sgang(workspace):
    cases = {
        "python -m accelerate.commands.launch t.py": "would not see accelerate launch",
        "/venv/bin/deepspeed t.py": "would not see deepspeed",
        "/venv/bin/torchrun --standalone t.py": "would not see torchrun",
        "/opt/bin/mpirun -H a:2,b:2 t": "with -H",
        "/opt/bin/mpirun t": "once 4",
        "/venv/bin/torchrun t.py": "per-node 4",
        "accelerate launch t.py": "per-node 4",
    }
    for line, wanted in cases.items():
        workspace.write_program("run.sh", f"export PYTHONPATH=$PWD\n{line}\n")
        assert wanted in outcome(workspace, "bash run.sh", **role(nodes=2, per_node=2)), line


def test_an_option_that_only_the_launcher_can_honour_lets_it_run(workspace):
    cases = {
        "torchrun --nproc_per_node 2 --redirects 3 t.py": "per-node 2",
        "torchrun --of-a-later-release 7 --nproc_per_node 2 t.py": "per-node 2",
        "torchrun --nproc_per_node 2 --tee 3 t.py": "per-rank 2",
        "mpirun -np 1 a : -np 2 b": "once 3",
        "mpirun -np 4 --map-by node -H a:4,b:4 t": "once 4 = 2 x 2",
        "mpirun -np 4 -H a:1,b:3 t": "once 4",
        "deepspeed --num_gpus 2 --autotuning run t.py": "once 2",
    }
    check(workspace, cases)
    standalone = {"torchrun --standalone --nproc_per_node 2 t.py": "per-node 4 = 2 x 2"}
    by_tasks = {"torchrun --nnodes $SLURM_NTASKS --nproc_per_node 2 t.py": "per-node 4 = 2 x 2"}
    check(workspace, standalone | by_tasks, **role(nodes=2))


@pytest.mark.parametrize("keys", [{"launch": "per-rank"}, {"checkpoint": {"every": 9}}])
def test_a_job_that_must_run_in_every_rank_is_refused_for_what_would_differ(workspace, keys):
    cases = {
        f"tar xf a; {TORCHRUN}": '"tar" would run in every rank',
        f"{MPIRUN} --out run-$(date +%s)": "its own value",
        f"{MPIRUN} | tee log": 'would write "log" anew',
        f"{TORCHRUN}; {TORCHRUN}": "still in the last",
        "mpirun -np 2 -wdir a t": '"-wdir"',
        f"echo start; {MPIRUN}": "per-rank 2",
    }
    check(workspace, cases, **keys)


def test_options_are_read_as_their_launcher_reads_them(workspace):
    cases = {
        "torchrun --nnode=2 --nproc 3 -t3 t.py": "per-rank 6 = 2 x 3, gpus 0",
        "torchrun --nproc_per_node gpu t.py": "per-rank 1, gpus 1",
        "deepspeed --include localhost:0,1 t.py": "per-rank 2 = 1 x 2, gpus 1",
        "deepspeed --num_g 2 --bind_cores_to_rank t.py": "per-rank 2 = 1 x 2, gpus 1",
        "deepspeed --num_nodes 2 --num_gpus 4 t.py": "per-rank 8 = 2 x 4, gpus 1",
        "DS_ACCELERATOR=cpu deepspeed --num_gpus 4 t.py": "per-rank 4 = 1 x 4, gpus 0",
        "accelerate launch --multi_gpu --num_processes 2 t.py": "per-rank 2, gpus 1",
        "accelerate launch --cpu --num_processes 2 t.py": "per-rank 2, gpus 0",
        "horovodrun -np 8 --host-discovery-script f.sh --slots 4 python t.py": "8 = 2 x 4",
        "horovodrun -np 2 --min-np 1 t": "per-rank 2",
        "torchrun --nnodes 2:4 --nproc_per_node 2 t.py": "{'min': 4, 'max': 8} = 4 x 2",
        "accelerate launch --gpu_ids 0,1 t.py": "per-rank 2 = 1 x 2, gpus 1",
        "CUDA_VISIBLE_DEVICES=0,1 deepspeed t.py": "per-rank 2 = 1 x 2, gpus 1",
        "CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node=gpu t.py": "2 = 1 x 2, gpus 1",
        "mpirun -H a:2 -H b:2 t": "4 = 2 x 2",
        "mpiexec -genv A=1 -genv B 2 -outfile-pattern logs/%r -n 4 t": "once 4",
        "torchrun --n 2 t.py": "--n could mean",
        "torchrun --nproc_per_node=a100:4 t.py": "--nproc_per_node must be a whole number",
        "torchrun --nproc_per_node= t.py": "--nproc_per_node must be a whole number",
        "torchrun --nnodes 0 t.py": "--nnodes must be a whole number",
        "torchrun --nnodes 3:2 t.py": "--nnodes must be a whole number",
        "mpirun -np two t": "-np must be a whole number",
        "horovodrun -np 0 t": "-np must be a whole number",
        "deepspeed --num_gpus 2 --include a:0 t.py": "only one of",
        "accelerate launch --num_processes 3 --num_machines 2 t.py": "evenly",
        "torchrun --nnodes 2 --node_rank 0 t.py": "--node_rank is 0 on each of the 2 nodes",
        "accelerate launch --num_machines 2 --machine_rank 1 t.py": "--machine_rank is 1 on each",
        "torchrun --nnodes 2 --node_rank 0 --rdzv_backend c10d t.py": "per-rank 2",
        "srun t": "leave it out",
        "S=srun; timeout 20 $S t": "leave it out",
    }
    check(workspace, cases)
    check(workspace, {"deepspeed --num_gpus 2 t.py": "gpus 0"}, **role(gpus=0))


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_host_files_are_read(workspace, end):
    text = "\ufeff# ours\n\nalpha slots=4\nbeta\tslots=4 # new\n".replace("\n", end)
    (workspace.path / "hosts").write_text(text)
    (workspace.path / "machines").write_text(f"alpha:3{end}beta:3{end}")
    (workspace.path / "bad").write_text(f"alpha slots=2{end}beta slots=many{end}")
    cases = {
        "mpirun --hostfile hosts t": "per-rank 8 = 2 x 4, gpus 0",
        "mpirun -np 4 --hostfile hosts t": "4 = 1 x 4",
        "mpirun -npernode 1 --hostfile hosts t": "2 = 2 x 1",
        "mpiexec -f machines t": "6 = 2 x 3",
        "horovodrun -np 8 --hostfile hosts t": "8 = 2 x 4",
        "deepspeed --hostfile hosts t.py": "per-rank 8 = 2 x 4, gpus 1",
        "deepspeed -H hosts --num_nodes 1 t.py": "4 = 1 x 4",
        "deepspeed -H hosts --include beta t.py": "4 = 1 x 4",
        "deepspeed -H hosts --include alpha:0,2@beta:1,3 t.py": "4 = 2 x 2",
        "deepspeed -H hosts --exclude alpha:0@beta:3 t.py": "6 = 2 x 3",
        "deepspeed -H hosts --exclude gamma t.py": '"gamma", which is not in the host file',
        "deepspeed -H hosts --include alpha:4 t.py": "slot 4 of alpha",
        "mpirun --hostfile bad t": "bad:2: ",
        "mpirun --hostfile missing t": 'no host file "missing"',
    }
    check(workspace, cases)
    sized = {"mpirun --hostfile missing t": "3 = 3 x 1", "mpirun --hostfile hosts t": "--hostfile"}
    check(workspace, sized, **role(nodes=3))


def test_accelerates_configuration_is_read(workspace):
    saved = workspace.path / "hub/accelerate/default_config.yaml"
    saved.parent.mkdir(parents=True)
    saved.write_text("distributed_type: FSDP\nnum_machines: 2\nnum_processes: 8\nmachine_rank: 0\n")
    (workspace.path / "cpu.json").write_text(
        '{"distributed_type": "MULTI_CPU", "num_processes": 3}'
    )
    (workspace.path / "bad.yaml").write_text("num_processes: 2\nnum_machines: [\n")
    cases = {
        "accelerate launch t.py": "per-rank 8 = 2 x 4, gpus 1",
        "accelerate launch --num_processes 4 t.py": "per-rank 4 = 2 x 2, gpus 1",
        "accelerate launch --config_file cpu.json t.py": "per-rank 3, gpus 0",
        "accelerate launch --config_file bad.yaml t.py": "bad.yaml:",
        "accelerate launch --config_file missing t.py": 'no configuration "missing"',
    }
    env = {"HF_HOME": str(workspace.path / "hub")}
    check(workspace, cases, env)
    check(workspace, {"accelerate launch t.py": "default_config.yaml:3"}, env, **role(replicas=3))


def test_a_replica_may_hold_a_launcher(workspace):
    line = "torchrun --nproc_per_node 4 t.py"
    workspace.write_program("run.sh", line + "\n")
    assert outcome(workspace, line, **role(replicas=1)) == "per-rank 1, gpus 0"
    assert outcome(workspace, "sh run.sh", **role(gpus=4)) == "per-rank 1, gpus 4"
    assert outcome(workspace, line, **role(nodes=2, per_node=1)) == "per-rank 2 = 2 x 1, gpus 0"
    assert "per_node: 4 with --nproc_per_node" in outcome(workspace, line, **role(per_node=2))
    assert "per_node: 4" in outcome(workspace, "sh run.sh", **role(per_node=2))
    assert "again on each node" in outcome(workspace, "mpirun -np 4 t", launch="per-node")


def test_restarts_are_the_launchers_where_it_does_not_run(workspace):
    def restarts(line):
        file = workspace.write_job(command=line)
        return json.loads(workspace.run("sgang", "render", "--json", file).out)["job"]["restart"]

    line = "torchrun --nproc_per_node 2 --max-restarts 9 t.py"
    assert (restarts(line)["max"], restarts(f"tar xf a; {line}")["max"]) == (9, 3)


def test_a_manifests_launcher_is_found_behind_a_shell_with_arguments(workspace):
    launcher = pods(command=["bash", "-c", "mpirun -np 4 $0", "./bench"])
    file = write(workspace, job("MPIJob", {"Launcher": launcher, "Worker": pods(2)}))
    got, _, warnings = translate(workspace, file)
    assert (got["roles"]["worker"]["replicas"], got["launch"], warnings) == (4, "once", "")
