"""The dashboard's server and the real TensorBoard, over HTTP. tests/frameworks has the browser."""

import json
import re
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from harness.paths import SGANG
from harness.records import write_log, write_record
from harness.workspace import wait_for

THEN = 1_700_000_000
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
FETCH = """import http.client, sys, urllib.parse
url = urllib.parse.urlsplit(sys.argv[1])
connection = http.client.HTTPConnection(url.netloc)
connection.request("GET", url.path + "?" + url.query)
response = connection.getresponse()
print(response.status, response.read().decode(errors="replace"))"""


@contextmanager
def serving(workspace, *command):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([SGANG, *command, "--json"], env=workspace.env, **streams) as server:
        try:
            yield server, json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()


def fetch(url, method="GET"):
    try:
        response = DIRECT.open(urllib.request.Request(url, method=method))
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.read().decode(), response.headers


def ask(url):
    status, body, _ = fetch(url)
    assert status == 200, body
    return json.loads(body)


def test_the_dashboard_is_on_loopback_behind_its_token_and_needs_nothing_else(workspace):
    write_record(workspace.path / "home", "job", THEN)
    with serving(workspace, "dashboard") as (server, url):
        port, token = urlsplit(url).port, urlsplit(url).path.strip("/")
        sockets = workspace.run("ss", "--no-header", "-ltn", f"sport = :{port}").out
        assert [line.split()[3] for line in sockets.splitlines()] == [f"127.0.0.1:{port}"]
        assert token not in Path(f"/proc/{server.pid}/cmdline").read_text()
        for wrong in ("", "api/jobs", "app.js", f"{token[:-1]}/api/jobs", f"{token}0/api/jobs"):
            status, body, _ = fetch(f"http://127.0.0.1:{port}/{wrong}")
            assert (status, token in body) == (403, False)
        assert fetch(url + "api/jobs", "DELETE")[0] == 405
        assert fetch(url + "api/job?name=../jobs/job")[0] == 404

        # Anyone on the host can connect, so a request must not be held in memory until it ends.
        endless = socket.create_connection(("127.0.0.1", port))
        with endless, pytest.raises(ConnectionError):
            endless.sendall(b"GET /" + b"x" * (64 << 20))

        _, page, headers = fetch(url.rstrip("/"))
        assert headers["Content-Security-Policy"].startswith("default-src 'self';")
        wanted, fetched = re.findall(r'(?:src|href)="([^#"]+)"', page), set()
        while wanted:
            status, text, _ = fetch(url + (name := wanted.pop()))
            assert status == 200
            fetched.add(name)
            wanted += set(re.findall(r'from "\./([^"]+)"', text)) - fetched
        assert {"style.css", "plot.js"} < fetched

        error = workspace.run("sgang", "dashboard", "--port", port, status=1).err
        assert f"cannot listen on port {port}" in error
        server.terminate()
        assert server.wait() == 0


def test_connections_that_never_finish_hold_up_nobody(workspace):
    with serving(workspace, "dashboard") as (_, url), ExitStack() as stack:
        address = ("127.0.0.1", urlsplit(url).port)
        idlers = [stack.enter_context(socket.create_connection(address)) for _ in range(700)]
        for idler in idlers:
            idler.sendall(b"GET /")
        assert ask(url + "api/jobs")["total"] == 0
        # The answer did not wait for them to be dropped.
        with pytest.raises(BlockingIOError):
            idlers[-1].recv(1, socket.MSG_DONTWAIT)


def test_its_answers_are_bounded_and_a_logviewer_has_only_its_job(workspace):
    home = workspace.path / "home"
    record = write_record(home, "paused", THEN - 1, state="Suspended")
    lines = [(THEN, f"line {i}") for i in range(3000)]
    write_log(record, "worker-0.1", [*lines, (THEN, "1%\r\x1b[1m99%\x1b[0m\r"), (THEN, "x" * 9000)])
    for i in range(510):
        write_record(home, f"job-{i}", THEN + i)
    with serving(workspace, "dashboard") as (_, url):
        listing = ask(url + "api/jobs")
        assert (listing["total"], len(listing["jobs"])) == (511, 500)
        assert [job["name"] for job in listing["jobs"][:2]] == ["paused", "job-509"]
        assert ask(url + "api/jobs?search=JOB-50")["total"] == 11
        texts = [line["text"] for line in ask(url + "api/logs?name=paused&lines=99999")["lines"]]
        assert (len(texts), texts[-2], len(texts[-1])) == (2000, "99%", 2004)
        found = ask(url + "api/logs?name=paused&search=LINE+12&lines=200")["lines"]
        assert (len(found), found[0]["text"]) == (111, "line 12")
    with serving(workspace, "logviewer", "paused") as (_, url):
        assert ask(url + "api/jobs") == {"only": "paused", "total": 0, "jobs": [], "warnings": []}
        assert ask(url + "api/job?name=paused")["state"] == "Suspended"
        for other in ("job?name=job-1", "logs?name=job-1", "nodes"):
            assert fetch(f"{url}api/{other}")[0] == 404
    assert "did you mean" in workspace.run("sgang", "logviewer", "pased", status=2).err


def test_it_ends_when_idle_and_a_site_can_forbid_it(workspace):
    assert "ended after 1s unused" in workspace.run("sgang", "dashboard", "--idle", "1s").err
    workspace.run("sgang", "dashboard", "--idle", "9d", status=2)
    (workspace.path / "site.yaml").write_text("policy: {dashboard: false}")
    workspace.write_program("config/sgang/site.yaml", "policy: {dashboard: true}")
    for command in (["dashboard"], ["logviewer", "job"]):
        result = workspace.run("sgang", *command, env={"SGANG_SITE": "site.yaml"}, status=2)
        assert "policy forbids" in result.err


@pytest.fixture
def with_tensorboard(cluster):
    return cluster.path_with(Path(sys.executable).parent)


def get_from(cluster, url):
    status, _, body = cluster.run(sys.executable, "-c", FETCH, url).out.partition(" ")
    return int(status), body


def board_of(cluster, name):
    def settled(job):
        return job["tensorboard"] and (job["tensorboard"]["url"] or job["tensorboard"]["error"])

    return cluster.wait_until(settled, name, 120)["tensorboard"]


def test_tensorboard_shows_the_training_to_its_owner_alone(cluster, with_tensorboard):
    job = cluster.write_train_job(
        train={"steps": 10**9},
        checkpoint={"dir": "/sg-out/ckpt"},
        volumes=["./out:/sg-out"],
        tensorboard=True,
    )
    cluster.write_program("config/sgang/site.yaml", "ports: 20001-20400")
    cluster.run("sgang", "submit", job, env=with_tensorboard)
    cluster.kill(cluster.training(1)["ranks"][0]["pid"], "STOP")
    board = board_of(cluster, "job")
    url = urlsplit(board["url"])
    assert url.port in range(20001, 20401)
    text = cluster.run("sgang", "get", "job").out
    assert board["url"] in text
    assert re.search(rf"ssh -N -L {url.port}:n1:{url.port} \S*login\n", text)
    tags = board["url"] + "data/plugin/scalars/tags"
    wait_for(lambda: "train/loss" in get_from(cluster, tags)[1], "the loss", interval=0.5)

    token = url.path.strip("/")
    for path in ("/", "/data/plugin/scalars/tags", "/data/environment"):
        status, body = get_from(cluster, f"http://{url.netloc}{path}")
        assert (status, token in body) == (404, False)
    processes = cluster.run("ps", "-eww", "-o", "args").out
    assert token not in processes + cluster.logs()
    assert "data_server" not in processes
    [file] = cluster.path.glob("home/jobs/job/*/tensorboard")
    assert file.stat().st_mode & 0o077 == 0

    cluster.kill(cluster.get()["ranks"][0]["pid"], "CONT")
    cluster.run("sgang", "cancel", "job")
    assert (cluster.get()["tensorboard"], file.exists()) == (None, False)


def test_tensorboard_runs_on_a_node_under_salloc_and_ends_with_the_job(cluster, with_tensorboard):
    until_told = "until [ -e stop ]; do sleep 0.1; done"
    board = {"logdir": "runs", "public": True}
    roles = {"worker": {"nodes": 2}}
    job = cluster.write_job(roles=roles, command=until_told, code=".", tensorboard=board)
    path = with_tensorboard["PATH"]
    cluster.start(f"PATH='{path}' salloc -N2 sh -c 'sgang run {job}; sleep 600'", "run")
    wait_for(lambda: cluster.run("sgang", "get", "job", status=None).status == 0, "its record")
    url, code = board_of(cluster, "job")["url"], cluster.get()["code"]
    assert re.fullmatch(r"http://n[12]:\d+/", url)
    assert json.loads(get_from(cluster, url + "data/logdir")[1])["logdir"] == f"{code}/runs"
    Path(code, "stop").touch()
    assert cluster.ended()["state"] == "Succeeded"
    servers = ("pgrep", "-f", "tensorboard_server")
    wait_for(lambda: cluster.run(*servers, status=None).status == 1, "TensorBoard to end")


def test_a_job_goes_on_where_tensorboard_is_not_installed(cluster):
    cluster.write_program("bin/python3", f'#!/bin/sh\nexec {sys.executable} -S "$@"')
    job = cluster.write_job(command="sleep 600", tensorboard=True)
    path = {"PATH": f"{cluster.path}/bin:{SGANG.parent}:/usr/bin"}
    cluster.run("sgang", "submit", job, env=path)
    assert "install tensorboard" in board_of(cluster, "job")["error"]
    assert cluster.wait_until(lambda job: job["state"] == "Running")["restarts"] == 0

    cluster.write_program("bin/python3", "#!/bin/sh\nkill -KILL $$")
    crash = cluster.write_job("crash", command="sleep 600", tensorboard=True)
    own = {"mount": "/sg-own", "scratch": True}
    board = {"logdir": "/sg-own"}
    hidden = cluster.write_job("hidden", command="sleep 600", volumes=[own], tensorboard=board)
    cluster.run("sgang", "submit", crash, hidden, env=path)
    assert "was killed by SIGKILL" in board_of(cluster, "crash")["error"]
    assert "each rank has to itself" in board_of(cluster, "hidden")["error"]
