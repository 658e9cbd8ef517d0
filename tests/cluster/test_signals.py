"""What a rank's processes get of Slurm's signals and sgang's."""

import sys

import pytest

from harness.cluster import Cluster
from harness.workspace import wait_for

PYTHON = f"{sys.executable} -S"
# Its child stands for a loader's worker. It saves once the file `go` lets it.
SAVER = """
import os, signal, subprocess, sys, time
name, number = os.environ["SGANG_JOB_NAME"], signal.Signals["SIG" + sys.argv[1]]
rank = os.environ.get("WORKER", "")
child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
heard = []
signal.signal(number, lambda *_: heard.append(1))
open(f"{name}{rank}.ready", "w").close()
while not heard:
    time.sleep(0.05)
open(f"{name}{rank}.warned", "w").close()
if rank == "1":
    sys.exit(75)
while not os.path.exists(f"{name}.go"):
    time.sleep(0.05)
child.stdin.write(b"x")
assert child.stdout.read(1) == b"x"
print("saving", flush=True)
with open(f"{name}{rank}.saved", "w") as file:
    file.write(str(len(heard)))
"""
# As the real one, it ends its workers' whole groups on a signal, or when one of them fails.
TORCHRUN = """
import os, signal, subprocess, sys, time
workers = [
    subprocess.Popen([sys.executable, "-S", *sys.argv[1:]], start_new_session=True,
                     env=os.environ | {"WORKER": rank})
    for rank in "01"
]
def end(*_):
    for worker in workers:
        if worker.poll() is None:
            os.killpg(worker.pid, signal.SIGKILL)
    sys.exit(1)
signal.signal(signal.SIGTERM, end)
while not os.path.exists("launched.go"):
    time.sleep(0.05)
workers[1].wait()
end()
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("signals")) as sandbox:
        (sandbox.path / "saver.py").write_text(SAVER)
        yield sandbox


def saver(signal="TERM"):
    return f"{PYTHON} saver.py {signal}"


def submit(cluster, name, command, signal="TERM"):
    job = cluster.write_job(name, command=command, restart={"signal": signal, "grace": "10m"})
    cluster.run("sgang", "submit", job)


def await_file(cluster, name):
    wait_for((cluster.path / name).exists, name)


def finish_save(cluster, name):
    """Returns how often the program has heard its signal."""
    await_file(cluster, f"{name}.warned")
    (cluster.path / f"{name}.go").touch()
    cluster.wait_until(lambda job: job["exit_code"] is not None, name)
    assert (cluster.path / f"{name}.saved").exists(), cluster.logs(name)
    return int((cluster.path / f"{name}.saved").read_text())


def test_scancel_warns_the_program_once_and_spares_what_it_needs(shared):
    jobs = {
        "filtered": (f"{saver()} | grep -v debug | sort >filtered.out", "TERM"),
        "other-signal": (f"{saver('USR2')} | cat", "USR2"),
        "interrupt": (f"{saver('INT')} | cat", "INT"),
        "only-term": (saver(), "USR1"),
        "timed": (f"timeout 1h {saver()} | cat", "TERM"),
        "tidy": (f"trap 'ls tidy.saved >tidy.out' EXIT; {saver()}; true", "TERM"),
        "trapping": (f"trap 'touch trapping.out' TERM; {saver()}; true", "TERM"),
        "both-traps": (
            f"trap : EXIT; trap 'kill -USR2 $!' SIGTERM; {saver('USR2')} & wait; wait",
            "TERM",
        ),
        "forwarding": (f"trap 'kill $!' TERM; {saver()} & wait; wait", "TERM"),
        "deserting": (f"trap exit TERM; {saver()} & wait", "TERM"),
        "monitored": (f"sleep 600 & {saver()}; wait", "TERM"),
    }
    for name, (command, signal) in jobs.items():
        submit(shared, name, command, signal)
    for name in jobs:
        await_file(shared, f"{name}.ready")
        shared.run("scancel", f"--name={name}")
        assert finish_save(shared, name) == 1, name
        assert "stopping the ranks" in shared.logs(name)
    assert (shared.path / "filtered.out").read_text() == "saving\n"
    assert (shared.path / "tidy.out").read_text() == "tidy.saved\n"
    assert (shared.path / "trapping.out").exists()
    shared.run("pgrep", "-x", "sleep", status=1)


def test_a_trap_does_not_wait_for_a_command_that_has_no_handler(shared):
    submit(
        shared, "trap", "trap 'touch trap.saved' TERM; sh -c 'touch trap.ready; sleep 600'; true"
    )
    await_file(shared, "trap.ready")
    shared.run("sgang", "cancel", "trap")
    assert (shared.path / "trap.saved").exists()


def test_a_launcher_cuts_no_save_short(shared):
    (shared.path / "torchrun").write_text(TORCHRUN)
    shared.write_program("launch", f"#!/bin/sh\nexec {PYTHON} torchrun saver.py TERM\n")
    submit(shared, "launched", ["./launch"])
    for rank in "01":
        await_file(shared, f"launched{rank}.ready")
    launcher = shared.wait_until(lambda job: job["ranks"][0]["pid"], "launched")["ranks"][0]["pid"]
    shared.run("scancel", "--name=launched")
    wait_for(lambda: shared.run("ps", "-o", "state=", "-p", launcher).out == "T\n", "its pause")
    (shared.path / "launched.go").touch()
    shared.ended("launched")
    assert (shared.path / "launched0.saved").exists()


def test_slurms_other_signals_reach_the_program_once(shared):
    for name in ("USR2", "HUP", "INT"):
        submit(shared, name, f"{saver(name)} | cat")
    for name in ("USR2", "HUP", "INT"):
        await_file(shared, f"{name}.ready")
        shared.run("scancel", f"--signal={name}", f"--name={name}")
        assert (finish_save(shared, name), shared.get(name)["state"]) == (1, "Succeeded")


def test_usr1_loses_nothing(shared):
    submit(shared, "handles", f"{saver('USR1')} | cat")
    submit(shared, "warns-so", saver("USR1"), "USR1")
    submit(shared, "saves-on-term", f"{saver()} | cat")
    submit(shared, "deaf", "touch deaf.ready; until [ -e deaf.go ]; do sleep 0.05; done")
    endless = {"steps": 10**9, "hidden": 8, "evaluate_every": 10**9}
    states = {"handles": "Succeeded", "warns-so": "Suspended", "saves-on-term": "Suspended"}
    for name, state in states.items():
        await_file(shared, f"{name}.ready")
        shared.run("scancel", "--signal=USR1", f"--name={name}")
        assert (finish_save(shared, name), shared.get(name)["state"]) == (1, state)

    await_file(shared, "deaf.ready")
    shared.run("scancel", "--signal=USR1", "--name=deaf")
    shared.run("sgang", "submit", shared.write_train_job(train=endless, checkpoint={"every": "1d"}))
    step = shared.wait_until(lambda job: job["step"])["step"]
    shared.run("scancel", "--signal=USR1", "--name=job")
    job = shared.wait_until(lambda job: job["saved_step"])
    assert (job["state"], job["restarts"], job["saved_step"] >= step) == ("Running", 0, True)
    shared.run("sgang", "cancel", "job")

    (shared.path / "deaf.go").touch()
    job = shared.ended("deaf")
    assert (job["state"], job["restarts"]) == ("Succeeded", 0)


def test_a_program_starts_with_the_signals_of_a_task_of_srun(shared):
    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    expected = shared.run("srun", *show).out
    assert shared.run("sgang", "run", "--framework", "pytorch", *show).out == expected
    for name, keys in {
        "plain": {},
        "usr2": {"restart": {"signal": "USR2"}},
        "stepping": {"checkpoint": {"every": 5}},
        "entered": {"restart": {"signal": "USR2"}, "volumes": [f"{shared.path}:/mnt"]},
    }.items():
        assert (
            expected in shared.run("sgang", "run", shared.write_job(name, command=show, **keys)).out
        )


def test_slurm_suspends_and_kills_the_programs_group_with_its_agent(shared):
    submit(shared, "grouped", "sleep 601 & touch grouped.ready; wait")
    await_file(shared, "grouped.ready")
    job = shared.wait_until(lambda job: job["ranks"][0]["pid"], "grouped")

    def states():
        return shared.run("ps", "-o", "state=", "-C", "sleep", status=None).out.split()

    shared.run("scontrol", "suspend", job["slurm_jobs"][0])
    wait_for(lambda: states() == ["T"], "the suspension")
    shared.run("scontrol", "resume", job["slurm_jobs"][0])
    wait_for(lambda: states() == ["S"], "the program to go on")
    shared.run("scancel", "--signal=KILL", job["slurm_jobs"][0])
    wait_for(lambda: not states(), "the program's end")


def test_the_rendezvous_secret_is_in_a_private_file_alone(shared):
    line = (
        'stat -c "mode %a" "$SGANG_MEETING_FILE"; cp "$SGANG_MEETING_FILE" secret; env; ps -eo args'
    )
    step = ("--framework", "pytorch", "sh", "-c", line)
    secrets = set()
    for arguments in (step, [shared.write_job("secret", command=line)]):
        output = shared.run("sgang", "run", *arguments).out
        secret = (shared.path / "secret").read_text()
        assert ("mode 600\n" in output, len(secret), secret in output) == (True, 32, False)
        secrets.add(secret)
    assert len(secrets) == 2
