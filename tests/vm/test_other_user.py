"""Bob shares the nodes with Ada, whose home is open to him, as it is on many clusters."""

import json
import re
from urllib.parse import urlsplit

import pytest

from harness.machines import NODES, USERS
from harness.vm_cluster import PATIENCE, User
from harness.workspace import wait_for

PRIVATE = "for-ada-alone"


@pytest.fixture(scope="module")
def site(booted, ada, engine_job):
    booted.slow_down_verbs("200ms")
    # The job has a place for one more rank than there are nodes.
    workers = {"replicas": {"min": 3, "max": 4}, "per_node": 1, "memory": "500M"}
    train = engine_job["train"] | {"shards": 4}
    saves = {"every": "20s"}
    note = {"NOTE": PRIVATE}
    ada.submit("model", roles={"worker": workers}, train=train, checkpoint=saves, env=note)
    script = 'echo "$NOTE" | tee "$SGANG_TMPDIR/note" "$SGANG_CHECKPOINT_DIR/note"; sleep 1d'
    ada.submit("script", command=script, env=note)
    ada.wait_until("model", lambda job: job["saved_step"])
    wait_for(lambda: PRIVATE in ada.logs("script"), "the script", PATIENCE, 2)
    yield booted
    booted.clear()
    booted.slow_down_verbs(None)


@pytest.fixture
def bob(site):
    return User("bob", site["login"])


def on_each_node(user, script):
    return user.run("srun", "-N3", "--mem=200M", "bash", "-c", script, status=None).out


def test_he_can_read_no_file_or_process_of_her_jobs(ada, bob):
    look = (
        "find /nfs/ada/.sgang /tmp /var/tmp /run /dev/shm -user ada -type f -readable 2>/dev/null; "
        "cat /proc/[0-9]*/{cmdline,environ} 2>/dev/null | "
        "grep -aoE 'for-ada-alon[e]|SGANG_SECRE[T]='"
    )
    # The search itself works.
    assert {"status.json", PRIVATE} <= set(re.split(r"[/\n]", on_each_node(ada, look)))
    assert bob.shell(look, None) == ""
    assert on_each_node(bob, look) == ""


def test_slurm_and_sgang_tell_him_nothing_of_them(ada, bob):
    job = ada.get("script")
    (number,) = job["slurm_jobs"]
    checkpoints = ada.get("model")["checkpoint_dir"]
    said = bob.shell(f"scontrol -d show job; scontrol write batch_script {number} -", None)
    assert "script" in said
    assert PRIVATE not in said
    for command in (
        "get script",
        "logs script",
        f"logs {job['full_name']}",
        "attach script -- env",
        "cancel script",
        f"checkpoint list {checkpoints}",
        f"checkpoint export {checkpoints} hers.safetensors",
    ):
        result = bob.run(
            "env", "SGANG_HOME=/nfs/ada/.sgang", "sgang", *command.split(), status=None
        )
        assert result.status != 0, command
        assert PRIVATE not in result.out + result.err
    assert ada.get("script")["state"] == "Running"


def test_he_cannot_join_her_ranks_or_disturb_them(site, ada, bob):
    before = ada.training("model")
    for node in NODES:
        sockets = site[node].shell("ss --no-header --listening --tcp --extended --processes")
        mine = [line for line in sockets.splitlines() if f"uid:{USERS['ada']} " in line]
        ports = [line.split()[3].rpartition(":")[2] for line in mine if '(("sgang' in line]
        assert ports
        assert all(61000 <= int(port) <= 61999 for port in ports), "outside SrunPortRange"
        there = User("bob", site[node])
        for port in ports:
            there.shell(f"curl --silent --max-time 3 http://{node}:{port}/", None)
    batch_host = before["ranks"][0]["node"]
    sockets = site[batch_host].shell("ss --no-header --tcp --processes state established")
    supervisor = site[batch_host].shell("pgrep --oldest -f 'supervise .*/model/'").strip()
    (port,) = set(re.findall(rf":(\d+) +\S+ +users:.*pid={supervisor},", sockets))
    agent = (
        f"SLURM_LAUNCH_NODE_IPADDR={site[batch_host].address} SGANG_SUPERVISOR_PORT={port} "
        f"SGANG_SECRET=guess SGANG_LAUNCH=0 SGANG_AGENT_RECORD={before['record']} sgang agent"
    )
    said = bob.run("srun", "bash", "-c", agent, status=1).err
    assert "has lost its supervisor" in said
    assert bob.run("srun", "sgang", "agent", "--join", before["record"], status=None).status != 0

    after = ada.training("model")
    assert after["ranks"] == before["ranks"]
    assert (after["restarts"], after["replacements"]) == (0, 0)
    assert "interrupted" not in ada.logs("model")
    assert ada.get("script")["restarts"] == 0


def test_he_can_neither_read_nor_stall_her_dashboard(ada, bob):
    ada.write("dashboard.json", "")
    dashboard = ada.start("exec sgang dashboard --json", "dashboard.json")
    line = wait_for(lambda: ada.shell("cat dashboard.json"), "its address", PATIENCE, 1)
    url = json.loads(line)["url"]
    port = urlsplit(url).port
    assert "script" not in bob.shell(f"curl --silent http://127.0.0.1:{port}/api/jobs")
    assert urlsplit(url).path not in bob.shell("ps -ef")

    bob.write("idlers.py", ada.shell("cat idlers.py"))
    idlers = bob.start(f"exec python3 idlers.py {port}", "idlers.out")
    wait_for(lambda: bob.shell("cat idlers.out"), "his connections", PATIENCE, 1)
    # Behind his, with 5 s for each, a request would wait for minutes.
    for _ in range(3):
        answer = ada.run("curl", "--silent", "--max-time", 60, "-K-", stdin=f"url={url}api/jobs")
        assert "script" in {job["name"] for job in json.loads(answer.out)["jobs"]}
    assert bob.shell("cat idlers.out") == "holding\n"
    bob.run("kill", idlers)
    ada.run("kill", dashboard)
