"""Files that are out of reach, for a while or for good."""

import re

from harness.faults import pids
from harness.workspace import wait_for, write_data

ENDLESS = {"steps": 10**9, "hidden": 4, "evaluate_every": 10**9}
IMPATIENT = {"SGANG_OUTAGE_SECONDS": "0"}


def start(cluster, name, workers, **sections):
    write_data(cluster.path / f"{name}.data")
    train = ENDLESS | {"data": f"{name}.data"}
    job = cluster.write_train_job(name, {"replicas": workers}, train, **sections)
    cluster.run("sgang", "submit", job)
    return cluster.training(workers, name=name)


def take_away(path):
    """Returns what brings it back."""
    away = path.rename(path.with_name(".away-" + path.name))
    return lambda: away.rename(path)


def waiting(cluster, name):
    wait_for(lambda: "trying again" in cluster.logs(name), f"{name} to notice the outage")


def a_replacement_waits_for_its_data(cluster):
    before = start(cluster, "data", 2)
    bring_back = take_away(cluster.path / "data.data")
    cluster.kill(pids(before)[1])
    waiting(cluster, "data")
    bring_back()
    after = cluster.training(2, past=before["step"], name="data")
    assert (pids(after)[0], after["restarts"]) == (pids(before)[0], 1)
    cluster.run("sgang", "cancel", "data")


def a_replacement_waits_for_its_checkpoints(cluster):
    before = start(cluster, "alone", 1, checkpoint={"every": "1s"})
    saved = cluster.wait_until(lambda job: job["saved_step"], "alone")["saved_step"]
    cluster.kill(pids(before)[0], "STOP")
    bring_back = take_away(cluster.path / "alone.ckpt")
    cluster.kill(pids(before)[0])
    waiting(cluster, "alone")
    bring_back()
    assert cluster.wait_until(lambda job: job["resumed_from"], "alone")["resumed_from"] >= saved
    cluster.run("sgang", "cancel", "alone")


def survivors_save_before_the_job_gives_up(cluster):
    for name, sections, cause in [
        ("gone", {"env": IMPATIENT}, "the replacement for worker-1 cannot start: .*gone.data"),
        ("spent", {"restart": {"max": 0}}, "worker-1 on n. was killed by SIGKILL"),
    ]:
        before = start(cluster, name, 2, **sections)
        take_away(cluster.path / f"{name}.data")
        cluster.kill(pids(before)[1])
        job = cluster.ended(name)
        assert job["state"] == "Failed"
        assert re.match(cause, job["reason"]), job["reason"]
        assert cluster.saved_steps(name) == [job["step"]]
        assert job["step"] >= before["step"]


def saves_that_keep_failing_are_the_reason(cluster):
    start(cluster, "unsaved", 2, checkpoint={"every": 50}, env=IMPATIENT)
    (cluster.path / "blocker").touch()
    take_away(cluster.path / "unsaved.ckpt/claims")
    (cluster.path / "blocker").rename(cluster.path / "unsaved.ckpt/claims")
    job = cluster.ended("unsaved")
    assert (job["state"], job["restarts"]) == ("Failed", 0)
    assert re.search("in a row could not be saved in .*: Not a directory", job["reason"])


def test_no_step_is_lost(cluster):
    a_replacement_waits_for_its_data(cluster)
    a_replacement_waits_for_its_checkpoints(cluster)
    survivors_save_before_the_job_gives_up(cluster)
    saves_that_keep_failing_are_the_reason(cluster)


def test_a_job_that_ends_while_its_record_is_away_loses_no_line(cluster):
    script = "echo 0; until [ -e go ]; do sleep 0.05; done; seq 1 20000; echo $$ >ended"
    cluster.run("sgang", "submit", cluster.write_job(command=script))
    wait_for(lambda: "[worker-0] 0" in cluster.logs(), "the first line")
    [status] = cluster.path.glob("home/**/status.json")
    bring_back = take_away(status.parent)
    (cluster.path / "go").touch()
    ended = cluster.path / "ended"
    pid = wait_for(lambda: ended.exists() and ended.read_text().strip(), "the last line")
    wait_for(lambda: cluster.run("ps", "-p", pid, status=None).status, "the rank to exit")
    bring_back()
    assert cluster.ended()["state"] == "Succeeded"
    wait_for(lambda: "[sgang] succeeded" in cluster.logs(), "the supervisor's last line")
    assert re.findall(r"\[worker-0\] (\d+)", cluster.logs()) == [str(i) for i in range(20001)]


def test_a_tensorflow_job_without_a_chief_waits_for_every_worker(cluster):
    first_has_ended = "sgang get job | grep -q 'worker-0.*Succeeded'"
    late = f"until {first_has_ended}; do sleep 0.1; done; touch result"
    job = cluster.write_job(
        roles={"worker": {"replicas": 2}, "ps": {"command": "sleep 600"}},
        framework="tensorflow",
        command=f'[ "$SGANG_ROLE_INDEX" = 0 ] || {{ {late}; }}',
    )
    cluster.run("sgang", "submit", "--wait", job)
    assert (cluster.path / "result").exists()
