import pytest

from harness.paths import ROOT

SHOW = 'echo "$SGANG_ROLE-$SGANG_ROLE_INDEX $SGANG_RANK/$SGANG_WORLD_SIZE $WORD ${LANG-unset}"'
SHOWN = [
    "chief-0 0/3 a 'b' $(c) 0 unset",
    "worker-0 1/3 a 'b' $(c) 1 unset",
    "worker-1 2/3 a 'b' $(c) 2 unset",
]


@pytest.fixture
def job(cluster):
    (cluster.path / "show.sh").write_text(SHOW)
    return cluster.write_job(
        roles={"chief": {}, "worker": {"replicas": 2}},
        command="true",
        env={"WORD": "a 'b' $(c) ${SGANG_RANK}", "LANG": None},
    )


@pytest.mark.parametrize(
    "line",
    [
        "srun -N2 -n3 --sgang-job=job.yaml sh show.sh",
        "srun -N2 -n3 --export=NONE --sgang-job job.yaml /bin/sh show.sh",
        "salloc -N2 -n3 --sgang-job=job.yaml srun sh show.sh",
    ],
)
def test_each_task_gets_its_role_and_environment(cluster, job, line):
    assert sorted(cluster.run(*line.split(), env={"LANG": "C"}).out.splitlines()) == SHOWN


def test_a_batch_job_gets_the_file_as_it_was_at_submission(cluster, job):
    script = f"#!/bin/sh\n#SBATCH -n3 -o out --sgang-job={job}\nrm {job}\nsrun sh show.sh\n"
    (cluster.path / "script").write_text(script)
    cluster.run("sbatch", "--wait", "script")
    assert sorted((cluster.path / "out").read_text().splitlines()) == SHOWN


def test_without_its_option_it_does_nothing(cluster):
    assert "SGANG_ROLE" not in cluster.run("srun", "env").out
    assert "--sgang-job=FILE" in cluster.run("sbatch", "--help").out


def test_the_sandbox_loads_it_with_the_line_that_is_shipped(cluster):
    shipped = (ROOT / "spank-plugin/plugstack.conf.in").read_text().splitlines()[-1]
    loaded = cluster.run("cat", "/run/sgang/plugstack.conf").out.strip()
    assert loaded == shipped.replace("@CMAKE_INSTALL_PREFIX@", "/run/sgang/prefix")


@pytest.mark.parametrize("line", ["srun {} true", "salloc {} true", "sbatch {} --wrap true"])
def test_a_bad_job_or_one_that_does_not_fit_is_refused_at_submission(cluster, job, line):
    (cluster.path / "bad.yaml").write_text("name: a\ncomand: x\n")
    for options, cause in (
        ("--sgang-job=bad.yaml", 'bad.yaml:2:1: unknown key "comand"'),
        (f"-n2 --sgang-job={job}", "it has 2 tasks where the job needs 3; ask for --ntasks=3"),
    ):
        assert cause in cluster.run(*line.format(options).split(), status=1).err
    assert cluster.run("squeue", "--noheader", "--states=all").out == ""


def test_a_mistake_found_on_the_node_fails_the_task_and_drains_nothing(cluster):
    job = cluster.write_job(command="true", env={"A": "${NOT_SET}"})
    submit = ("sbatch", "--wait", "-o", "out", f"--sgang-job={job}", "--wrap", "srun echo ran")
    cluster.run(*submit, status=1)
    output = (cluster.path / "out").read_text()
    assert "NOT_SET is not set" in output
    assert "ran\n" not in output
    assert cluster.run("sinfo", "--noheader", "--list-reasons").out == ""


def test_a_step_without_the_jobs_gpus_does_not_run(cluster):
    job = cluster.write_job(command="true", roles={"worker": {"gpus": 1}})
    refusal = cluster.run("salloc", "srun", f"--sgang-job={job}", "echo", "ran", status=1)
    assert "needs GPUs, and this step has none" in refusal.err
    assert refusal.out == ""


@pytest.mark.usefixtures("pmix")
def test_the_engine_trains_through_the_plugin_alone(cluster):
    job = cluster.write_train_job(worker={"nodes": 2, "per_node": 2})
    srun = ("srun", "-N2", "--ntasks-per-node=2", f"--sgang-job={job}")
    assert "--mpi=pmix" in cluster.run(*srun, "sgang", "engine", status=2).err
    assert "on 4 ranks" in cluster.run(*srun, "--mpi=pmix", "sgang", "engine").err
    assert cluster.saved_steps() == [20]


def test_a_step_that_does_not_fit_frees_its_place(cluster, job):
    output = cluster.batch(f"#SBATCH -n3 --sgang-job={job}\nsrun -n1 true || srun echo fits")
    assert "--sgang-job=none" in output
    assert output.count("fits\n") == 3
