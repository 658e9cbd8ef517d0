"""Batch scripts under the real sbatch, beside the job files that `sgang convert` makes of them."""

import os
import random
import re
import shutil

from harness.cluster import Cluster
from harness.workspace import wait_for

SEEDS = int(os.environ.get("SGANG_DIRECTIVE_SEEDS", "60"))
# Each option's spellings, and values for it.
OPTIONS = [
    (["-J", "--job-name", "--job"], ["a", "'a b'", '"x#y"', "a#b", r"a\#b", r"'it\'s'", "é"]),
    (["--comment", "--comm"], ["\"a 'b'\"", r'"a\"b"', "a'b c'd", "''", r"a\ b", "'a", ":a"]),
    (
        ["-t", "--time"],
        ["5", "90:30", "1:02:03", "1-2", "1-2:3", "2-0:0:1", "0", "-1", "UNLIMITED"],
    ),
    (["-p", "--partition", "--par"], ["main", "urgent", "main,urgent"]),
    (["-N", "--nodes"], ["1", "2", "2-2"]),
    (["-n", "--ntasks"], ["2", "4", "04"]),
    (["-c", "--cpus-per-task", "--cpus-per-t", "--cpus"], ["1", "2"]),
    (["--mem"], ["1G", "600", "500mb", "1500K", "1g", "0"]),
    (["-x", "--exclude", "--exclud"], ["n4", "n[3-4]"]),
    (["--nice"], ["5"]),
    (["--no-requeue", "--requeue", "--no-req", "-O", "-OH", "--contig", "--exclusive"], []),
]
FIELDS = "JobName|Comment|TimeLimit|Partition|NumTasks|CPUs/Task|MinMemoryNode|ExcNodeList|Nice"
FLAGS = "Requeue|Contiguous|OverSubscribe"


def draw_script(seed):
    draw = random.Random(seed)
    text = "#!/bin/bash\n#SBATCH -J job"
    for names, values in draw.choices(OPTIONS, k=draw.randint(2, 7)):
        name = draw.choice(names)
        joint = draw.choice(["=", "=", " ", "\t"] if name.startswith("--") else ["", " "])
        text += draw.choice(
            [
                *["\n#SBATCH "] * 8,
                *[" "] * 3,
                *("\n#SBATCH", "\n\n# note\n#SBATCH\t", " # -n3\n#SBATCH ", "\n #SBATCH "),
                *("\n##SBATCH ", "\n# SBATCH ", "\nA=1\n#SBATCH "),
            ]
        )
        text += name + (joint + draw.choice(values) if values else "")
    return text + "\nsrun ./t\n"


def as_slurm_has_it(cluster, script):
    """None if sbatch refuses it."""
    line = 'id=$(sbatch --parsable --hold "$0") && scontrol show job $id && scancel $id'
    result = cluster.run("bash", "-c", line, script, status=None)
    if result.status != 0:
        return None
    fields = re.findall(rf"\b({FIELDS}|{FLAGS})=(.*?)(?= +[\w/:]+=| *$)", result.out, re.M)
    return {name: value for name, value in fields if value}


def test_directives_are_read_as_sbatch_reads_them(cluster):
    compared = 0
    for seed in range(SEEDS):
        script = draw_script(seed)
        if r"a\ b" in script and cluster.release() < "24.05":
            # sgang reads it as the later releases do.
            script = script.replace(r"a\ b", "'a b'")
        (cluster.path / "job.sbatch").write_text(script)
        wanted = as_slurm_has_it(cluster, "job.sbatch")
        converted = cluster.run("sgang", "convert", "job.sbatch", status=None)
        assert converted.status == (1 if wanted is None else 0), (seed, script, converted.err)
        if wanted is not None:
            (cluster.path / "job.yaml").write_text(converted.out)
            cluster.run("bash", "-c", "sgang render job.yaml > rendered.sbatch")
            assert as_slurm_has_it(cluster, "rendered.sbatch") == wanted, (seed, script)
            compared += 1
    assert compared > SEEDS / 3


SEE = """#!/bin/bash
echo "$SLURMD_NODENAME $SLURM_PROCID/$SLURM_NTASKS gpus=$CUDA_VISIBLE_DEVICES in=${PWD##*/}" \\
  "files=$(ulimit -n) A=$A B=$B $(printf '[%s]' "$@")" >> "$SEEN"
"""
SCRIPTS = {
    "variables": """#SBATCH -N2 --ntasks-per-node=2 --gres=gpu:2
        ls no-such-file
        export A="a  b" && mkdir -p sub/logs
        ulimit -n 500
        cd sub
        B=not-exported; C=only-an-argument; WORDS="x y"; LIST=(1 "2 3"); WORLD_SIZE=77; LOGS=logs
        last() { ../see.sh last "$@" "$(cat out)" logs/*; }
        trap 'last $WORDS' EXIT
        OPTIONS="--kill-on-bad-exit=1 -o $LOGS/%t.txt"
        echo old > out
        srun $OPTIONS bash -c '../see.sh "$@" $SLURM_PROCID' _ $WORDS "$C" "${LIST[@]}" \\
            $SLURM_PROCID "$(hostname)" $WORLD_SIZE > out
        ../see.sh after $?""",
    "pipe": """#SBATCH -n2 --gpus-per-task=1 -N1
        echo old > log
        CMD="./see.sh \\$SLURM_LOCALID; echo line"
        B=b srun bash -c "$CMD" 2>&1 | tee log
        ./see.sh $(cat log)""",
    "mpirun": """#SBATCH -N2 --ntasks-per-node=2
        export A=a OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
        WORD=word
        sh -c "echo before $(hostname) >> $SEEN"
        mpirun --bind-to none sh -c 'echo $(hostname) $OMPI_COMM_WORLD_RANK $A $0 >> $SEEN' $WORD
        ./see.sh after""",
    "skipped": """#SBATCH -n2
        [ -e see.sh ] && { ./see.sh early; exit 0; }
        srun ./see.sh never
        ./see.sh never""",
    "components": """#SBATCH -N1 --gres=gpu:1
        #SBATCH hetjob
        #SBATCH -N1 -n1
        srun sh -c 'echo first $CUDA_VISIBLE_DEVICES >> $SEEN' : sh -c 'echo second >> $SEEN'""",
}


def test_the_tasks_see_what_they_saw_under_sbatch(tmp_path):
    with Cluster(tmp_path, "--nodes", 2, "--gpus", 2) as cluster:
        cluster.write_program("see.sh", SEE)
        for name, lines in SCRIPTS.items():
            script = "#!/bin/bash\n" + re.sub(r"(?m)^ +", "", lines) + "\n"
            (tmp_path / name).write_text(script)
            cluster.run("sbatch", name, env={"SEEN": f"{tmp_path}/{name}.sbatch"})
            wait_for(lambda: not cluster.run("squeue", "--noheader").out, name)
            shutil.rmtree(tmp_path / "sub", ignore_errors=True)
            (tmp_path / "job.yaml").write_text(cluster.run("sgang", "convert", name).out)
            seen = {"SEEN": f"{tmp_path}/{name}.sgang"}
            cluster.run("sgang", "submit", "--wait", "job.yaml", env=seen)
            wanted, got = (
                sorted((tmp_path / f"{name}.{way}").read_text().splitlines())
                for way in ("sbatch", "sgang")
            )
            assert got == wanted, name
