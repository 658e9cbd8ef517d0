"""A job that is submitted again after something in it has changed."""

import json
import re
import shutil
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.projects import TRAIN, Project
from harness.workspace import wait_for


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("changes"), "--nodes", 1) as cluster:
        yield cluster


def test_another_command_or_variable_is_refused_with_the_difference(shared):
    env = {"LR": "0.1", "SEED": "${MY_SEED}", "DB": "user:hunter2@host"}
    project = Project(shared, "a", env=env, checkpoint={"dir": "ckpt"})
    project.write("train.sh", TRAIN + 'echo "${DECAY:-0}"\n')
    seed = {"MY_SEED": "1"}
    assert project.train(env=seed) == ["a"]
    longer = ("--set", "command=[bash, train.sh, '+']")
    for options, variables, difference in (
        (longer, {}, 'command was "bash train.sh", and is now "bash train.sh +"'),
        (("--set", "args=[x]"), {}, 'is now "bash train.sh x"'),
        (("--set", "env.LR=0.2"), {}, 'env.LR was "0.1", and is now "0.2"'),
        (("--set", "env.MORE=1"), {}, "env.MORE was not set"),
        (("--set", "env.WINDOW=1"), {}, "env.WINDOW was not set"),
        (("--set", "env.LOG_STD=1"), {}, "env.LOG_STD was not set"),
        (("--set", "setup=export RATE=2"), {}, "env.RATE was not set"),
        (("--set", "env.DB=user:other@host"), {}, 'env.DB was "(hidden'),
        (("--set", "name=copy", *longer), {}, "the earlier job named train"),
        ((), {"MY_SEED": "2"}, "MY_SEED, which the job reads, has another value"),
        ((), {"DECAY": "2"}, "DECAY, which the job reads, is set, and was not"),
    ):
        error = project.refusal(*options, env=seed | variables)
        assert error.startswith("job.yaml:")
        assert difference in error
    shared.run("grep", "-r", "hunter2", "home/provenance", status=1)

    logging = ("--set", "env.NCCL_DEBUG=INFO", "--set", "env.WANDB_MODE=offline")
    assert project.train(*logging, env=seed | {"UNREAD": "1"}) == ["a", "a"]
    assert project.train("--resume", *longer, env=seed) == ["a", "a", "a+"]
    assert "resumed after a change: command was" in project.sgang("logs", "train").out
    assert 'was "bash train.sh +"' in project.refusal(env=seed)
    assert project.train("--fresh", env=seed) == ["a"]
    assert [path.name for path in (project.path / "ckpt").iterdir()] == ["model"]
    [aside] = project.path.glob("ckpt+replaced-*")
    assert (aside / "model").read_text().split() == ["a", "a", "a+"]


def test_a_job_that_left_nothing_and_one_that_only_shares_the_directory_simply_run(shared):
    project = Project(shared, "b", checkpoint={"dir": "ckpt"})
    project.write("ckpt/base", "what the user has put there")
    project.sgang("run", "job.yaml", "--set", "command=exit 3", status=3)
    assert project.train() == ["b"]
    project.write("evaluate.sh", 'echo good > "$SGANG_CHECKPOINT_DIR/score"')
    project.train("--set", "name=evaluate", "--set", "command=[bash, evaluate.sh]")
    assert "holds the work of train" in project.sgang("logs", "evaluate").out
    assert "env.LR was not set" in project.refusal("--set", "env.LR=1")
    evaluate = ("--set", "name=evaluate", "--set", "command=[bash, evaluate.sh]")
    assert "those of train" in project.refusal(*evaluate, "--fresh")
    project.sgang("run", "job.yaml", "--", "bash", "evaluate.sh")
    assert project.train() == ["b", "b"]
    shutil.copytree(project.path, shared.path / "copy")
    assert "env.LR was not set" in Project(shared, "copy", checkpoint={"dir": "ckpt"}).refusal(
        "--set", "env.LR=1"
    )
    project.write("twin.yaml", (project.path / "job.yaml").read_text().replace('"train"', '"twin"'))
    assert "two files have this checkpoint directory" in project.refusal("twin.yaml")
    assert "more than checkpoints" in project.refusal("--set", "checkpoint.dir=.", "--fresh")


def test_mended_code_continues_an_unfinished_run_and_never_a_finished_one(shared):
    project = Project(
        shared,
        "c",
        command="bash $HERE/train.sh && python3 -m tools.end conf.json base > out",
        env={"HERE": "."},
    )
    sources = {
        "tools/__init__.py": "",
        "tools/end.py": "from layers import dense\n\nexit(dense.STATUS)  # hydra.main('end')\n",
        "layers/dense.py": "STATUS = 3\n",
        "conf/end.yaml": "defaults: [{model: small}]\n",
        "conf/model/small.yaml": "width: 1\n",
        "conf.json": "{}",
        "base/model.safetensors": "weights",
    }
    for name, text in sources.items():
        project.write(name, text)
    project.sgang("run", "job.yaml", status=3)
    for name in ("conf.json", "conf/model/small.yaml", "base/model.safetensors"):
        project.write(name, "other")
        assert f"this has changed: {name}\n" in project.refusal()
        project.write(name, sources[name])
    sources["layers/dense.py"] = "STATUS = print(id(0))\n"
    project.write("layers/dense.py", sources["layers/dense.py"])
    assert project.train() == ["c", "c"]
    assert "has changed since the checkpoint: layers/dense.py" in project.sgang("logs", "train").out

    for name, text in (sources | {"train.sh": TRAIN}).items():
        project.write(name, text + "\n")
        assert f"it had finished, and since then this has changed: {name}\n" in project.refusal()
        project.write(name, text)
    assert "(setup)" in project.refusal("--set", "setup=source ./environment")
    project.write("plot.py", "import layers.dense\n")
    project.write("conf/model/huge.yaml", "width: 9\n")
    assert project.train() == ["c", "c", "c"]


WEIGHTS = {"base/model.safetensors": "weights"}
# The job's keys, and its files. The last of those is edited.
LAYOUTS = {
    "model in a config": ({"args": ["sft.yaml"]}, {"sft.yaml": "model: ./base\n"} | WEIGHTS),
    "model in JSON": ({"args": ["sft.json"]}, {"sft.json": '{"model": "base"}'} | WEIGHTS),
    "model in a script": ({}, {"main.py": "# from_pretrained('base')\n"} | WEIGHTS),
    "model in env": ({"env": {"MODEL": "./base"}}, WEIGHTS),
    "model in parts": (
        {"args": ["--model", "base"]},
        {"base/model_index.json": "{}", "base/unet/model.safetensors": "weights"},
    ),
    "SavedModel": (
        {"args": ["base"]},
        {"base/saved_model.pb": "", "base/variables/variables.data-00000-of-00001": "weights"},
    ),
    "config in env": ({"env": {"CONFIG": "exp.json"}}, {"exp.json": "{}"}),
    "joined": ({}, {"main.py": 'open(join("conf", "a", "b.yaml"))', "conf/a/b.yaml": ""}),
    "divided": ({}, {"main.py": 'HERE / "conf" / "b.yaml"', "conf/b.yaml": ""}),
    "config by name": ({"args": ["--config", "base"]}, {"configs/base.yaml": ""}),
    "dotenv": ({}, {"main.py": "load_dotenv()", ".env": "LR=1"}),
    "sourced": ({"setup": "source exp.env"}, {"exp.env": "export LR=1"}),
    "pattern": ({"command": "bash train.sh && ls data/*.jsonl"}, {"data/a.jsonl": "{}"}),
    "path in the line": (
        {"command": "PYTHONPATH=$(pwd)/lib:x bash train.sh"},
        {"main.py": "import net\n", "lib/net.py": ""},
    ),
    "path in env": ({"env": {"PYTHONPATH": ".."}}, {"main.py": "import net\n", "../net.py": ""}),
    "computed path": (
        {},
        {"main.py": "sys.path.insert(0, ROOT)\nimport net\n", "../net.py": ""},
    ),
    "installed in place": (
        {},
        {"main.py": "import net\n", "../setup.py": "", "../src/net/__init__.py": ""},
    ),
    "target": (
        {"args": ["exp.yaml"]},
        {"exp.yaml": "_target_: models.net.Net\n", "models/net.py": ""},
    ),
    "Hydra's folder": (
        {},
        {"main.py": '@hydra.main(config_path=".", config_name="exp")\n', "exp.yaml": ""},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_a_finished_run_used_is_found_where_projects_keep_it(shared, layout):
    keys, files = LAYOUTS[layout]
    project = Project(shared, f"layout{list(LAYOUTS).index(layout)}/exp", **keys)
    for name, text in ({"train.sh": TRAIN + ": main.py\n"} | files).items():
        project.write(name, text)
    [line] = project.train()
    assert project.train() == [line, line]
    project.write(name, text + "\n")
    assert f"{Path(name).suffix}\n" in project.refusal().split("this has changed: ")[1]


def test_settings_that_are_edited_during_a_run_count_and_its_outputs_do_not(shared):
    line = (
        "bash train.sh exp.json; date +%N >scores.json; : --output last.json; date +%N >last.json"
    )
    project = Project(shared, "e", command=line + "; [ ! -e edit ] || echo [] >exp.json")
    for name in ("exp.json", "scores.json", "last.json"):
        project.write(name, "{}")
    project.train()
    project.write("edit", "")
    project.train()
    assert "this has changed: exp.json\n" in project.refusal()


def test_a_log_a_comment_and_the_fabrics_variables_are_no_change(shared):
    project = Project(shared, "f", checkpoint={"dir": "ckpt"})
    project.sgang("run", "job.yaml", "--set", "command=echo typo >ckpt/train.log; exit 3", status=3)
    project.train("--set", "command=SEED=1 bash train.sh")
    line = "# again\nexport UCX_TLS=tcp\n\nNCCL_DEBUG=INFO SEED=1 bash train.sh # here"
    assert project.train("--set", f"command={json.dumps(line)}") == ["f", "f"]
    assert 'is now "SEED=2 bash train.sh"' in project.refusal(
        "--set", "command=SEED=2 bash train.sh"
    )

    project.write("train_v2.sh", TRAIN)
    copy = ("--set", "name=second", "--set", "command=[bash, train_v2.sh]")
    assert "the earlier job named train" in project.refusal(*copy)
    assert project.train("--resume", *copy) == ["f", "f", "f"]


def test_what_a_framework_writes_as_it_starts_is_no_checkpoint(shared):
    project = Project(shared, "g", checkpoint={"dir": "ckpt"})
    start = "cd ckpt; mkdir .hydra v0; touch .hydra/overrides.yaml v0/{hparams.yaml,metrics.csv}"
    project.sgang("run", "job.yaml", "--set", f"command={start} args.json; exit 3", status=3)
    assert project.train() == ["g"]


@pytest.mark.usefixtures("pmix")
def test_only_a_launchers_size_may_change(shared):
    line = "mpirun -np {} bash train.sh --num_nodes {}"
    project = Project(shared, "h", command=line.format(1, 100))
    project.train()
    assert "--num_nodes 1000" in project.refusal("--set", f"command={line.format(1, 1000)}")
    project.sgang("submit", "--wait", "job.yaml", "--set", f"command={line.format(2, 100)}")


@pytest.mark.parametrize(
    ("name", "script", "trains"),
    [
        ("test2", "second.sh", True),
        ("other", "train_generator.sh", True),
        ("other", "benchmarks/net.sh", True),
        ("other", "test_time_training.sh", True),
        ("next-token-predict", "second.sh", True),
        ("other", "eval_trained.sh", False),
        ("other", "test.sh", False),
        ("evaluation", "second.sh", False),
        (None, "train_v2.sh", True),
        (None, "second.sh", True),
        (None, "plot.sh", False),
    ],
)
def test_another_program_shares_the_directory_only_if_it_does_not_train(
    shared, name, script, trains
):
    folder = f"{name}-{Path(script).stem}"
    project = Project(shared, folder, name="test1", checkpoint={"dir": "ckpt"})
    project.train()
    project.write(script, "true")
    if name:
        words = ["--set", f"name={name}", "--set", f"command=[bash, {script}]"]
    else:
        words = ["--", "bash", script]
    said = project.sgang("run", "job.yaml", *words, status=2 if trains else 0).err
    assert ("the earlier job named test1" in said) == trains


def test_fresh_leaves_another_jobs_directory_inside_its_own(shared):
    inner = Project(shared, "inner", checkpoint={"dir": str(shared.path / "scratch/runs/inner")})
    outer = Project(shared, "outer", checkpoint={"dir": str(shared.path / "scratch")})
    inner.train()
    assert f"has the checkpoints of train of {inner.path}" in outer.refusal("--fresh")
    assert inner.train() == ["inner", "inner"]


@pytest.mark.parametrize(
    "line",
    [
        "sgang run --sgang-job=job.yaml {}",
        "srun --sgang-job=job.yaml {}",
        "salloc --sgang-job=job.yaml srun {}",
        "salloc --sgang-job=job.yaml sgang run {}",
    ],
)
def test_a_steps_own_command_is_compared(shared, line):
    project = Project(shared, re.sub(r"\W", "", line), checkpoint={"dir": "ckpt"})
    project.write("corpus", "")
    project.write("evaluate.sh", 'echo good > "$SGANG_CHECKPOINT_DIR/score"')

    def step(command, status=0):
        words = line.format(command).split()
        return shared.run("env", "-C", project.path, *words, status=status).err

    for command in ("bash train.sh 1", "bash evaluate.sh", "hostname", "bash train.sh 1"):
        step(command)
    said = step("bash train.sh 5", status=2 if "sgang run" in line else 1)
    assert 'was "bash train.sh 1", and is now "bash train.sh 5"' in said
    assert 'is now "bash train.sh"' in project.refusal()
    project.sgang("run", "job.yaml", "--resume", "--", "bash", "train.sh", "5")
    step("bash train.sh 5")
    assert (project.path / "result").read_text().split() == ["1", "1", "5", "5"]


def test_one_batch_script_may_train_in_stages(shared):
    project = Project(shared, "stages", checkpoint={"dir": "ckpt"})
    project.write("corpus", "")
    for name in ("prepare.sh", "finetune.sh"):
        project.write(name, TRAIN)

    def batch(last, status=0):
        line = f"srun bash prepare.sh p && srun bash train.sh t && srun bash finetune.sh {last}"
        words = ("sbatch", "--wait", "-o", "out", "--sgang-job=job.yaml", "--wrap", line)
        shared.run("env", "-C", project.path, *words, status=status)
        return "".join((project.path / "result").read_text().split())

    assert batch("f") == "ptf"
    assert batch("f") == "ptfptf"
    assert batch("g", status=1) == "ptfptfpt"
    assert 'was "bash finetune.sh f"' in (project.path / "out").read_text()
    assert project.train("--fresh") == []


def test_a_stage_that_writes_nothing_stays_a_stage_and_is_no_maker(shared):
    project = Project(shared, "done", checkpoint={"dir": "ckpt"})
    project.write("corpus", "")
    project.write("pretrain.sh", "[ ! -e result ] || exit 0\n" + TRAIN)

    def batch(*steps, status=0):
        line = " && ".join(f"sgang run job.yaml {step}" for step in steps)
        words = ("sbatch", "--wait", "-o", "out", "--wrap", line)
        shared.run("env", "-C", project.path, *words, status=status)
        return "".join((project.path / "result").read_text().split())

    first, second = "-- bash pretrain.sh p", "-- bash train.sh t"
    assert batch(first) == "p"
    assert batch(first, second) == "pt"
    assert batch(first, second) == "ptt"
    assert batch("--resume -- bash pretrain.sh q", second) == "pttt"
    batch("-- bash pretrain.sh q", status=2)
    assert 'was "bash pretrain.sh p"' in (project.path / "out").read_text()


def test_a_stage_that_has_never_written_is_known_by_its_whole_command(shared):
    project = Project(shared, "idle", checkpoint={"dir": "ckpt"})
    project.write("corpus", "")
    project.write("warm.sh", '[ "$1" != idle ] || exit 0\n' + TRAIN)
    line = "sgang run job.yaml -- bash warm.sh idle && sgang run job.yaml -- bash train.sh t"
    for _ in range(2):
        shared.run("env", "-C", project.path, "sbatch", "--wait", "-o", "out", "--wrap", line)
    other = ("sgang", "run", "job.yaml", "--", "bash", "warm.sh", "w")
    assert "--resume" in shared.run("env", "-C", project.path, *other, status=2).err
    assert (project.path / "result").read_text().split() == ["t", "t"]


def test_a_requeued_batch_script_may_compute_another_command(shared):
    project = Project(shared, "requeued", checkpoint={"dir": "ckpt"})
    project.write("script", "#!/bin/sh\nsrun bash train.sh ${SLURM_RESTART_COUNT:-0} && sleep $1\n")
    submit = ("sbatch", "--parsable", "--requeue", "--sgang-job=job.yaml", "script", 600)
    number = shared.run("env", "-C", project.path, *submit).out.strip()
    result = project.path / "result"
    wait_for(result.exists, "the first run")
    shared.run("scontrol", "requeue", number)
    wait_for(lambda: result.read_text().split() == ["requeued0", "requeued1"], "the second run")
    shared.run("scancel", number)


def test_an_evaluation_that_starts_before_the_first_save_hides_no_change(shared):
    project = Project(shared, "early", checkpoint={"dir": "ckpt"})
    project.write("evaluate.sh", "true")
    project.write("train.sh", "sgang run --overlap bash evaluate.sh\n" + TRAIN)
    step = ("run", "--sgang-job=job.yaml", "bash", "train.sh")
    project.sgang(*step, "1")
    assert 'was "bash train.sh 1"' in project.sgang(*step, "5", status=2).err


def test_a_directory_that_only_the_nodes_know_is_checked_there(shared):
    setup = {"setup": "export PLACE=ckpt", "checkpoint": {"dir": "${PLACE}"}}
    project = Project(shared, "d", **setup)
    project.train()
    project.sgang("submit", "--wait", "job.yaml", "--set", "env.LR=1", status=2)
    assert "env.LR was not set" in project.get()["reason"]
    assert (project.path / "ckpt/model").read_text() == "d\n"


def test_a_training_and_its_evaluation_are_deleted_together(shared):
    shared.run("sgang", "run", shared.write_train_job("both", train={"steps": 3}))
    job = shared.write_job("evaluation", command="true", checkpoint={"dir": "both.ckpt"})
    shared.run("sgang", "run", job)
    assert "delete both" in shared.run("sgang", "delete", "both", "--checkpoints", status=2).err
    shared.run("sgang", "delete", "both", "evaluation", "--checkpoints")
    assert not (shared.path / "both.ckpt").exists()


def test_the_engines_checkpoints_say_what_made_them(shared):
    job = shared.write_train_job("made", train={"steps": 3})
    shared.run("git", "init", "--quiet")
    shared.run("git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "-mx")
    shared.run("sgang", "run", job)
    shared.run("sgang", "engine", job, "--set", "train.steps=5")
    history = json.loads((shared.path / "made.ckpt/sgang-provenance.json").read_text())
    first, second = history["submissions"]
    assert (first["cluster"], first["project"]) == ("sandbox", str(shared.path))
    assert first["record"] == "made/" + Path(shared.get("made")["record"]).name
    assert first["commit"] == shared.run("git", "rev-parse", "HEAD").out.strip()
    assert (first["steps_before"], first["finished"], second["steps_before"]) == (None, True, 3)
