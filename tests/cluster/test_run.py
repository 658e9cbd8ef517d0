"""`sgang run COMMAND` beside srun itself."""

import os
import re
import shlex
import sys

import pytest

from harness.ranks import REPORT, column
from harness.text import AWKWARD
from harness.workspace import wait_for

RUN = ["sgang", "run", "--framework", "pytorch"]


def test_it_behaves_as_srun_does(cluster):
    cluster.write_program("here", "#!/bin/sh\necho here\n")
    (cluster.path / "plain.sh").write_text("echo no\n")
    for line in (
        "-N2 -l cat",
        "-N 2 --input=1 -l cat",
        "-N2 --ntasks-per 2 hostname",
        "-lN2 --ntasks-per-n 2 -m cyclic sh -c 'echo $SLURMD_NODENAME $SLURM_LOCALID'",
        "-n2 -c3 -J named -t5 -D /usr sh -c 'echo $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $PWD'",
        "printenv SLURM_JOB_NAME",
        "--export=NONE /bin/sh -c 'echo ${SGANG_HOME-scrubbed}'",
        "-n3 sh -c 'exit $((SLURM_PROCID * 3))'",
        "-n2 sh -c '[ $SLURM_PROCID = 0 ] && exit 200; kill -USR1 $$'",
        "-n2 -K sh -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 600'",
        "-l -w n1 echo a : -w n2 -n2 echo b",
        "here",
        "./plain.sh",
        "no-such-program",
        "-p nowhere true",
        "--no-such-option true",
    ):
        theirs, ours = (
            cluster.run(*command, *shlex.split(line), stdin="typed\n", status=None)
            for command in (["srun"], RUN)
        )
        assert ours.status == theirs.status, (line, ours, theirs)
        assert sorted(ours.out.splitlines()) == sorted(theirs.out.splitlines()), line


def test_what_looks_at_the_program_itself_is_left_to_srun(cluster):
    (cluster.path / "programs.conf").write_text("0 echo a\n1 echo b\n")
    out = cluster.run("sgang", "run", "-ln2", "--multi-prog", "programs.conf").out
    assert sorted(out.splitlines()) == ["0: a", "1: b"]
    cluster.run(*RUN, "--multi-prog", "programs.conf", status=2)


def at_a_terminal(cluster, command):
    """Starts it, and returns what types at it and what waits for text on its screen."""
    cluster.run("mkfifo", "keys")
    cluster.start(f"script -qef --command {shlex.quote(command)} /dev/null <>keys", "terminal")
    screen = cluster.path / "terminal.out"

    def press(text):
        keys = os.open(cluster.path / "keys", os.O_RDWR)
        os.write(keys, text.encode())
        os.close(keys)

    def see(text):
        wait_for(lambda: screen.exists() and re.search(text, screen.read_text()), text)

    return press, see


def test_one_ctrl_c_shows_the_tasks_and_a_second_ends_them(cluster):
    press, see = at_a_terminal(cluster, f"exec {' '.join(RUN)} -N2 sh -c 'echo up; sleep 600'")
    see(r"(?s)up.*up")
    press("\x03")
    see("one more within 1 sec")

    def ended():
        press("\x03")
        return (cluster.path / "terminal.status").exists()

    wait_for(ended, "srun to end the step", interval=0.3)
    assert cluster.finish("terminal").status == 130


@pytest.mark.parametrize(
    "what", ["--framework=pytorch --pty sh ask.sh", "--pty job.yaml", "job.yaml"]
)
def test_a_terminal_reaches_the_program(cluster, what):
    script = '[ -t 0 ] && echo "a tty" || echo "a pipe"; read -r word; echo "got $word"; exit 7'
    (cluster.path / "ask.sh").write_text(script)
    cluster.write_job(command=["sh", "ask.sh"], restart={"max": 0})
    press, see = at_a_terminal(cluster, f"sgang run {what}")
    see("a tty" if "--pty" in what else "a pipe")
    press("hello\n")
    see("got hello")
    assert cluster.finish("terminal").status == 7


def test_every_way_of_starting_gives_the_same_environment(cluster, reports):
    job = cluster.write_job(
        roles={"worker": {"nodes": 2, "per_node": 2}}, framework="pytorch", command=REPORT
    )
    report, shape = shlex.join(REPORT), "-N2 --ntasks-per-node=2"
    directive = f"#SBATCH {shape}"
    seen = []
    for script in (
        f"sgang run {shape} --framework pytorch {report}",
        f"salloc {shape} sgang run --framework=PyTorch -- {report}",
        f"{directive}\nsgang run --framework pytorch {report}",
        f"srun {shape} --sgang-framework=pytorch {report}",
        f"{directive} --sgang-framework=pytorch\nsrun {report}",
        f"{directive} --sgang-framework=pytorch\nsgang run {report}",
        f"sgang run {job}",
        f"{directive}\nsgang run {job}",
        f"sgang submit --wait {job}",
        f"srun {shape} --sgang-job={job} {report}",
        f"{directive} --sgang-job={job}\nsrun {report}",
        f"{directive} --sgang-job={job}\nsgang run {report}",
    ):
        cluster.batch(script) if "#SBATCH" in script else cluster.run("bash", "-c", script)
        ranks = reports()
        assert column(ranks, "RANK") == ["0", "1", "2", "3"], script
        assert column(ranks, "LOCAL_RANK") == ["0", "1", "0", "1"], script
        first = f"10.77.0.1{ranks[0]['SLURMD_NODENAME'][1]}"
        assert column(ranks, "MASTER_ADDR") == [first] * 4, script
        assert len(set(column(ranks, "MASTER_PORT"))) == 1
        varying = r"SLURM(?!_NTASKS_PER)|_SLURM|SRUN|PMI|.*MASTER_|.*HYDRA_|.*_plm_slurm_args"
        varying += r"|SGANG_(TMPDIR|JOB|CHECK|MEET)|_$|SHLVL|HOSTN|ENVIRONM|TMPDIR|OLDPWD"
        varying += "|TORCH_ELASTIC_SHUTDOWN_TIMEOUT"  # Only a job has a grace time.
        varying += "|SGANG_((AGENT|RESCUE)_SOCKET|MEMBER|SAVED_STEP)"  # Or an agent.
        varying += "|PATH|SGANG_(LAUNCH_CONTEXT|MOUNT|PLACE_VARIABLES)"  # These name the step.
        seen.append([{k: v for k, v in r.items() if not re.match(varying, k)} for r in ranks])
        assert seen[-1] == seen[0], script
        secretive = [name for name in ranks[0] if "SECRET" in name or "MEETING" in name]
        assert secretive == ["SGANG_MEETING_FILE"], script


def test_two_jobs_on_a_node_get_ports_of_their_own(cluster):
    hold = (
        "import os, pathlib, socket, sys, time\n"
        "address = os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT'])\n"
        "server = socket.create_server(address)\n"
        "pathlib.Path(sys.argv[1]).touch()\n"
        "while not pathlib.Path(sys.argv[2]).exists(): time.sleep(0.02)\n"
    )
    cluster.start(shlex.join([*RUN, "-wn1", sys.executable, "-c", hold, "a", "b"]), "first")
    cluster.run(*RUN, "-wn1", sys.executable, "-c", hold, "b", "a")
    assert cluster.finish("first").status == 0


@pytest.mark.parametrize("before", [[], ["job.yaml"]])
def test_arguments_arrive_byte_for_byte(cluster, reports, before):
    cluster.write_job(command="false")
    words = [*AWKWARD, "${NOT_SET}", "::", "[x]"]
    cluster.run(*RUN, *before, "--", *REPORT, *words, env={"V": "|".join(words)})
    [report] = reports()
    assert (report["arguments"], report["V"]) == (words, "|".join(words))
    assert not list(cluster.path.rglob("pwned"))


def test_bytes_that_are_not_utf8_arrive_too(cluster):
    line = r"""V=$'\xff' sgang run --framework jax sh -c 'printf %s "$0$V" | od -An -tx1' $'\xfe'"""
    assert cluster.run("bash", "-c", line).out.split() == ["fe", "ff"]


def test_sruns_options_apply_to_a_job_file(cluster):
    command = (
        'read -r word; echo "$word $SLURMD_NODENAME $OMP_NUM_THREADS $SLURM_JOB_PARTITION $PWD"'
    )
    job = cluster.write_job(roles={"trainer": {"replicas": 5}}, command=command)
    options = ["-l", "-N2", "-n2", "-c", "3", "--partition=urgent", "-x", "n1", "-K1", "-D/usr"]
    out = cluster.run("sgang", "run", *options, job, stdin="hi\n").out
    assert sorted(out.splitlines()) == ["0: hi n2 3 urgent /usr", "1: hi n3 3 urgent /usr"]
    scrubbed = ("--export=NONE", "--set", "command=[/bin/sh, -c, 'echo $SGANG_RANK$V']")
    assert cluster.run("sgang", "run", "-n1", job, *scrubbed, env={"V": "x"}).out == "0\n"
    assert "--nodes: " in cluster.run("sgang", "run", "-N", "two", job, status=2).err


def test_it_needs_no_pmix(cluster, reports):
    cluster.write_program(
        "bin/srun",
        '#!/bin/sh\ncase "$*" in *--mpi=list*) echo none; exit;; *mpi=pmi*) exit 9;; esac\n'
        'exec /usr/bin/srun "$@"\n',
    )
    job = cluster.write_job(roles={"worker": {"nodes": 2}}, framework="horovod", command=REPORT)
    for command in (["-N2", "--framework=horovod", *REPORT], [job]):
        cluster.run("sgang", "run", *command, env=cluster.path_with("bin"))
        ranks = reports()
        assert column(ranks, "HOROVOD_CROSS_RANK") == ["0", "1"]
        # Open MPI 5 would otherwise make a world of each.
        assert column(ranks, "PMIX_MCA_gds") == ["needs_a_Slurm_with_PMIx"] * 2


def test_an_open_mpi_that_would_make_a_world_of_each_rank_is_refused(cluster):
    cluster.write_program(
        "bin/srun",
        '#!/bin/sh\ncase "$*" in *--mpi=list*) echo pmi2; exit;; esac\nexec /usr/bin/srun "$@"\n',
    )
    job = cluster.write_job(roles={"worker": {"nodes": 2}}, framework="mpi", command=["true"])
    for banner, refused in (("(Open MPI) 5.0.7", True), ("(OpenRTE) 4.1.4", False)):
        cluster.write_program("bin/mpiexec", f"#!/bin/sh\necho 'mpiexec {banner}'\n")
        for command in (["-N2", "--framework=mpi", "true"], [job]):
            result = cluster.run(
                "sgang", "run", *command, env=cluster.path_with("bin"), status=None
            )
            assert (result.status != 0, "5.0.7 needs PMIx" in result.err) == (refused, refused)


def test_no_mistake_drains_a_node(cluster):
    cluster.write_job("setup", command="true", setup="false")
    cluster.write_job("node", command="true", node_setup="kill -9 $PPID")
    cluster.write_job("fabric", command="true", fabric="roce")
    for options, command, cause in (
        ("--sgang-job=setup.yaml", "true", "setup stopped at its line 1"),
        ("--sgang-job=node.yaml", "true", ""),
        ("--sgang-job=fabric.yaml", "true", "has no such port"),
        ("--sgang-framework=mpi", "mpirun true", "mpirun would start in every task"),
    ):
        output = cluster.batch(f"! srun {command}", options)
        assert cause in output
    error = cluster.run("sbatch", "--sgang-framework=pytroch", "--wrap=true", status=1).err
    assert 'did you mean "pytorch"' in error
    assert cluster.run("sinfo", "--noheader", "--list-reasons").out == ""
