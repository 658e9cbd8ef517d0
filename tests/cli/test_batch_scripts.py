"""`sgang convert` on batch scripts. tests/cluster/test_converted_scripts.py runs some."""

import json
import random
import re
import time

import pytest

TOKEN = "hf_" + "aB3" * 12


def convert(workspace, lines, status=0, name="job.sbatch"):
    """The job as sgang reads the converted file, that file's text, and the messages."""
    (workspace.path / name).write_text("#!/bin/bash\n" + lines + "\n")
    result = workspace.run("sgang", "convert", name, status=status)
    (workspace.path / "converted.yaml").write_text(result.out)
    job = json.loads(workspace.run("sgang", "render", "--json", "converted.yaml").out)["job"]
    return job, result.out, result.err


def shape(role):
    return tuple(role.get(key) for key in ("nodes", "per_node", "cpus", "gpus", "memory"))


def test_each_kind_of_line_goes_to_its_key(workspace):
    job, _, _ = convert(
        workspace,
        """#SBATCH -J "my run" --nodes=2 --ntasks-per-node 4  # --nodes=9
#SBATCH --gres=gpu:a100:4,nvme:1 -c8 --mem=64G -t 1-0 --part=gpu --signal=USR2@300
module purge
module load cuda/12.4 gcc
cd /data/run || exit
source ~/venv/bin/activate
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)
export WORLD_SIZE=$((SLURM_NNODES * SLURM_NTASKS_PER_NODE))
export NCCL_DEBUG=INFO
srun -n "$SLURM_NNODES" cp set.tar /local
srun --cpu-bind cores -l python train.py \\
    --fast
./collect.sh""",
    )
    assert job["name"] == "my-run"
    assert job["slurm"] == {
        "gres": "nvme:1",
        "job-name": "my run",
        "partition": "gpu",
        "time": "1-00:00:00",
    }
    assert shape(job["roles"]["worker"]) == (2, 4, 8, "a100:1", "16Gi")
    assert job["modules"] == {"purge": True, "use": [], "load": ["cuda/12.4", "gcc"]}
    assert (job["workdir"], job["framework"]) == ("/data/run", "pytorch")
    assert "source ~/venv/bin/activate\n" in job["setup"]
    assert "MASTER_ADDR" not in job["setup"]
    assert job["env"] == {"NCCL_DEBUG": "INFO"}
    assert job["node_setup"] == "cp set.tar /local\n"
    assert job["srun"] == {"cpu-bind": "cores", "label": True}
    assert job["command"] == "python train.py \\\n    --fast\n"
    assert job["teardown"].endswith("./collect.sh\n")
    assert [job["restart"][key] for key in ("policy", "signal", "grace")] == ["never", "USR2", "5m"]


@pytest.mark.parametrize(
    ("options", "line", "wanted"),
    [
        ("-N2 --gpus-per-node=4 --mem=0", "srun t", (2, 1, 1, 4, "all")),
        ("-N2 -n8 -G8 --cpus-per-gpu=3", "srun t", (2, 4, 3, 1, None)),
        ("-w a[1-2],b --tasks-per-node=2 --mem=3000", "srun t", (3, 2, 1, 0, "1500Mi")),
        ("-N2 --ntasks-per-node=4 -c2 --gres=gpu:4", "srun -n2 t", (2, 1, 8, 4, None)),
        (
            "-N2 --gres=gpu:4",
            "N=4\nA='-l -c 2'\nsrun $A --ntasks-per-node=$N t",
            (2, 4, 2, 1, None),
        ),
        ("-N1 -n8 --gres=gpu", "python t.py", (1, 1, 8, 1, None)),
    ],
)
def test_a_role_has_the_share_of_one_task(workspace, options, line, wanted):
    job, _, _ = convert(workspace, f"#SBATCH {options}\n{line}")
    assert shape(job["roles"]["worker"]) == wanted


def test_a_launcher_keeps_its_line(workspace):
    line = "torchrun --nnodes 2 --nproc_per_node 4 --rdzv_backend c10d --rdzv_endpoint $HEAD t.py"
    header = "#SBATCH -N2 --gres=gpu:4 -c8\nHEAD=$(hostname)\n"
    job, _, _ = convert(workspace, f"{header}srun {line}")
    assert (shape(job["roles"]["worker"]), job["command"]) == ((2, 1, 8, 4, None), line + "\n")
    job, _, _ = convert(workspace, "#SBATCH -N2 -n4\n./prepare\nmpirun ./t\n./report")
    assert (job["launch"], job["command"]) == ("once", "./prepare\nmpirun ./t\n./report\n")
    job, _, _ = convert(workspace, "#SBATCH --exclusive\ndeepspeed --num_gpus 4 t.py")
    assert job["roles"]["worker"]["gpus"] == 0


@pytest.mark.parametrize(
    "start", ["cd $SLURM_SUBMIT_DIR", 'cd "${SLURM_SUBMIT_DIR}" || exit', "cd ."]
)
def test_a_script_may_begin_by_entering_its_own_folder(workspace, start):
    (workspace.path / "job.sbatch").write_text(f"#!/bin/bash\n{start}\nexport A=1\nsrun ./train\n")
    assert "workdir" not in workspace.run("sgang", "convert", "job.sbatch").out


@pytest.mark.parametrize("count", [0, 2])
def test_a_launcher_that_never_restarts_gives_a_job_that_does_not(workspace, count):
    line = f"srun torchrun --max_restarts {count} t.py"
    (workspace.path / "job.sbatch").write_text(f"#!/bin/bash\n{line}\n")
    assert ("never" in workspace.run("sgang", "convert", "job.sbatch").out) == (count == 0)


def test_components_become_roles(workspace):
    header = "#SBATCH -N1 -c4 -p cpu -t 5\n#SBATCH hetjob\n#SBATCH -N2 --gres=gpu:2 -p gpu\n"
    for lines in (
        "srun ./serve : ./work",
        "srun --het-group=0 ./serve &\nsrun --het-group=1 ./work &\nwait",
    ):
        job, _, _ = convert(workspace, header + lines)
        assert [(*shape(r), r["slurm"], r["command"]) for r in job["roles"].values()] == [
            (1, 1, 4, 0, None, {"partition": "cpu"}, "./serve\n"),
            (2, 1, 1, 2, None, {"partition": "gpu"}, "./work\n"),
        ]
    assert "nothing in component 1" in convert(workspace, header + "srun ./serve", status=1)[2]


def test_retries_and_requeues_become_restart(workspace):
    job, _, _ = convert(workspace, "for i in {1..5}; do srun ./t && break; sleep 9; done")
    assert (job["command"], job["restart"]["max"]) == ("./t\n", 4)
    job, _, _ = convert(
        workspace,
        """#SBATCH --signal=B:USR1@90
again() { kill -USR2 $PID; wait; scontrol requeue $SLURM_JOB_ID; }
trap again SIGUSR1
srun ./t &
PID=$!
wait $PID""",
    )
    assert [job["restart"][key] for key in ("signal", "grace", "requeue")] == ["USR2", "1m30s", 10]
    assert (job["command"], job.get("teardown")) == ("./t\n", None)


@pytest.mark.parametrize(
    ("lines", "line", "cause"),
    [
        ("#SBATCH --node=2\nsrun t", 2, "may be any of --nodefile, --nodelist, --nodes"),
        ("#SBATCH --partiton=a\nsrun t", 2, "did you mean --partition"),
        ("#SBATCH --comment='a\nsrun t", 2, "never closed"),
        ("#SBATCH -n $N\nsrun t", 2, "must be a count"),
        ("#SBATCH -M other\nsrun t", 2, "cannot follow"),
        ("#SBATCH -N2-4\nsrun t", 2, "range of sizes"),
        ("#SBATCH -N1 -n3 --gres=gpu:2\nsrun t", 2, "2 GPUs cannot be shared out"),
        ("#PBS -l nodes=2\nsrun t", 2, "Slurm reads #PBS"),
        ("N=$(nproc)\nsrun -n $N t", 3, "only the running script knows"),
        ("[ -e a ] && A=--label\nsrun $A t", 3, "options in $A"),
        ("for lr in 1 2; do\n  srun t $lr\ndone", 2, "no loop"),
        ("srun ./a &\nsrun ./b", 2, "runs beside"),
        ("trap 'touch stop' USR1\nsrun t", 2, "restart.signal"),
        ("srun t || scontrol requeue $SLURM_JOB_ID", 2, "requeue"),
        ("srun t $1", 2, "no arguments"),
        ("export SLURM_NTASKS=2\nsrun t", 2, "the roles do"),
        ("#SBATCH -N2 --exclusive\nmpirun ./t", 3, "a slot for each CPU"),
        ("exec > log\nsrun t", 2, "would not reach the ranks"),
        ("A='srun t'\neval $A", 3, "inside a string"),
        ("#SBATCH -N2 -n4\nB=$SLURM_NTASKS\nsrun -n2 t", 3, "SLURM_NTASKS was 4"),
    ],
)
def test_what_is_not_placed_is_named_and_stays_as_a_comment(workspace, lines, line, cause):
    _, text, messages = convert(workspace, lines, status=1)
    assert re.search(rf"^job.sbatch:{line}:\d+: not placed: .*{re.escape(cause)}", messages, re.M)
    assert f"# line {line}: NOT PLACED: " in text
    assert f"\n#     {lines.splitlines()[line - 2]}\n" in text


def test_what_changes_nothing_is_a_warning(workspace):
    lines = (
        "#SBATCH -o log\n  #SBATCH -n3\ndate\n#SBATCH -n4\nsrun ./a\nsrun ./b $@\nexit\nsrun ./c"
    )
    job, _, messages = convert(workspace, lines)
    assert (job["roles"]["worker"]["replicas"], job["command"]) == (1, "./b $@\n")
    assert "srun ./a\n" in job["setup"]
    assert re.findall(r":(\d):\d+: warning", messages) == ["2", "3", "5", "6", "7", "9"]


def test_no_secret_gets_into_the_file_or_a_message(workspace):
    values = [TOKEN, "0a1b" * 10, "p4ss-word", "other one", "9z" * 10]
    job, text, messages = convert(
        workspace,
        f"""#SBATCH --export=ALL,MY_TOKEN={values[4]}
# was: {TOKEN}
export HF_TOKEN='{TOKEN}' PAD_TOKEN=pad
wandb login {values[1]}
git clone https://me:{values[2]}@example.org/a
DB_PASSWORD="{values[3]}" srun ./t""",
        status=1,
    )
    assert [value for value in values if value in text + messages] == []
    assert set(job["secrets"]) == {
        *("HF_TOKEN", "WANDB_API_KEY", "URL_PASSWORD", "DB_PASSWORD", "MY_TOKEN")
    }
    assert "PAD_TOKEN=pad" in job["setup"]
    assert re.findall(r":(\d):\d+: not placed: as an argument", messages) == ["6"]
    lines = f"cat > .env <<'END'\nHF_TOKEN={TOKEN}\nEND\nsrun ./t"
    assert "no shell expands ${HF_TOKEN}" in convert(workspace, lines, status=1)[2]


def test_a_script_is_known_by_its_content_and_only_convert_takes_it(workspace):
    script = "#!/bin/bash\n#SBATCH -J a -n2\nsrun ./t \\\n  x\n"
    clean = workspace.run("sgang", "convert", "/dev/stdin", stdin=script).out
    for name, content in {
        "job.yaml": script.encode(),
        "run": b"\xef\xbb\xbf" + script.replace("\n", "\r\n").encode(),
        "wide.txt": script.encode("utf-16"),
    }.items():
        (workspace.path / name).write_bytes(content)
        assert workspace.run("sgang", "convert", name).out == clean
        for verb in ("validate", "submit", "render"):
            assert f"sgang convert {name}" in workspace.run("sgang", verb, name, status=2).err
    (workspace.path / "job.slurm").write_text("#SBATCH -n2\nname: a\ncommand: t\n")
    workspace.run("sgang", "validate", "job.slurm")
    assert "name: b" in workspace.run("sgang", "convert", "run", "--set", "name=b").out
    for text, cause in {
        "#!/usr/bin/env python3\n#SBATCH -n2\nprint(1)": 'a script for "python3"',
        "#!/bin/sh\n#SBATCH -n2\nA=1": "starts no program",
        "#!/bin/sh\ndate\nsrun t 'a\nb": "stdin:3:8: a quote",
        "#!/bin/sh\n#SBATCH \u2013n2\nsrun t": "stdin:2:1: a typographic dash",
    }.items():
        result = workspace.run("sgang", "convert", "/dev/stdin", stdin=text, status=2)
        assert (result.out, cause in result.err) == ("", True)


@pytest.mark.parametrize(
    "line",
    [
        "export A{0}=x",
        "A{1}=$A{0}$A{0}",
        "#SBATCH --a{0}=1",
        "srun ./t{0}",
        "f{1}() {{ f{0}; }}",
        "A{0}_API_KEY=abc{0}",
    ],
)
def test_time_grows_with_the_script(workspace, line):
    def seconds(count):
        lines = "\n".join(line.format(i, i + 1) for i in range(count))
        script = f"#!/bin/bash\n{lines}\nsrun ./t $A{count} f{count}\n"
        began = time.monotonic()
        assert workspace.run("sgang", "convert", "/dev/stdin", stdin=script, status=None).status < 3
        return time.monotonic() - began

    assert seconds(4000) < 20 * seconds(500) + 0.5


def test_any_order_of_ordinary_lines_gives_a_valid_job_or_a_message(workspace):
    lines = [
        *("cd $SLURM_SUBMIT_DIR", "cd .", "cd /data || exit", "pushd a", "cd $HOME", "set -eu"),
        *("module load a", "module purge", "source a/bin/activate", "conda activate a", "date"),
        *("export A=1", "A=$(hostname)", "export B=$A/x", "N=2", "mkdir -p a", "wait", "exit 0"),
        *("trap 'echo a' EXIT", "trap 'scontrol requeue $SLURM_JOB_ID' USR1", "ulimit -n 99"),
        *("srun ./train $B", "srun -N $N ./train &", "srun torchrun --nnodes $N t.py | tee log"),
        *("mpirun ./train", "python t.py", "if [ -e a ]; then srun ./b; fi", "f() { srun a; }; f"),
        *("for i in 1 2; do srun ./train && break; done", "export MASTER_ADDR=$(hostname)"),
    ]
    draw = random.Random(1)
    for _ in range(150):
        script = "\n".join(
            ["#!/bin/bash", "#SBATCH -N2", *draw.choices(lines, k=draw.randint(1, 6))]
        )
        (workspace.path / "job.sbatch").write_text(script + "\n")
        result = workspace.run("sgang", "convert", "job.sbatch", status=None)
        assert result.status == 0 or (result.status in (1, 2) and "job.sbatch" in result.err), (
            script
        )
        if result.status == 0:
            (workspace.path / "job.yaml").write_text(result.out)
            assert workspace.run("sgang", "render", "job.yaml", status=None).status == 0, script
