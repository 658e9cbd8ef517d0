"""list, get, logs, delete and prune on jobs that have ended, with no Slurm."""

import json
import os
import random
import time

import pytest

from harness.records import stamp, write_log, write_record

DAY = 86400
THEN = 1_700_000_000


@pytest.fixture
def home(workspace):
    return workspace.path / "home"


def listed(workspace, *options):
    return json.loads(workspace.run("sgang", "list", "--json", *options).out)


def test_list_shows_the_latest_of_each_name_and_never_a_stale_line(workspace, home):
    assert listed(workspace) == []
    write_record(home, "b", THEN)
    record = write_record(home, "a", THEN + 5, state="Failed", reason="it\tbroke\n  badly")
    for directory in (home / "jobs").iterdir():
        os.utime(directory, (THEN, THEN))
    first = listed(workspace)
    assert [(job["name"], job["state"], job["reason"]) for job in first] == [
        ("b", "Succeeded", ""),
        ("a", "Failed", "it broke"),
    ]
    assert first[0]["submitted"] == first[0]["ended"] == stamp(THEN)
    assert listed(workspace) == first
    assert listed(workspace, "--state", "failed,Running") == first[1:]
    assert "did you mean" in workspace.run("sgang", "list", "--state", "runing", status=2).err

    index = home / "index/jobs"
    assert index.parent.stat().st_mode & 0o077 == 0
    for damage in (index.read_text()[:-9], index.read_text().replace("\t4\t", "\t9\t"), "\0" * 99):
        index.write_text(damage)
        assert listed(workspace) == first

    status = record / "status.json"
    status.write_text(status.read_text().replace("Failed", "Cancelled"))
    write_record(home, "b", THEN + 9, step=3)
    assert [(j["state"], j["step"]) for j in listed(workspace)] == [
        ("Cancelled", 5),
        ("Succeeded", 3),
    ]

    status.write_text("{")
    result = workspace.run("sgang", "list")
    assert str(status) in result.err
    assert [line.split()[0] for line in result.out.splitlines()] == ["NAME", "b"]
    workspace.run("sgang", "delete", "a")
    assert workspace.run("sgang", "list").err == ""


def test_list_and_get_agree(workspace, home):
    odd = 'a "quote", a \\ and ]}: \u00e9 {"state": "Running"}\\'
    events = [{"time_ms": 1000 * THEN + i, "text": odd * 50} for i in range(9)]
    changes = {"state": "Failed", "reason": odd, "events": events, "slurm_jobs": [3, 14]}
    shapes = [
        {"command": "a", "roles": {"w": {"replicas": 3, "gpus": 2}}},
        {"command": odd, "roles": {"w": {"replicas": 3, "gpus": 2}}, "framework": "jax"},
        {"command": "a", "roles": {"w": {"nodes": 2, "per_node": 4}}},
        {"command": "a", "roles": {"w": {"nodes": 2, "per_node": 4}}, "launch": "per-node"},
        {"train": {"data": "d", "steps": 1}},
        {"train": {"data": "d", "steps": 1, "model": "cnn"}},
    ]
    for i, shape in enumerate(shapes):
        file = (
            write_record(home, f"j{i}", THEN, restarts=i, total_steps=i or None, **changes)
            / "job.json"
        )
        rendered = workspace.run("sgang", "render", "--json", workspace.write_job(f"j{i}", **shape))
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"job": json.loads(rendered.out)["job"]})
        )
    jobs = listed(workspace)
    assert [(job["slurm_job"], job["ranks"], job["gpus"]) for job in jobs] == [
        (14, ranks, gpus) for ranks, gpus in ((3, 6), (3, 6), (8, 0), (2, 0), (1, 0), (1, 0))
    ]
    for job in jobs:
        whole = workspace.get(job["name"])
        both = job.keys() - {"slurm_job", "ranks", "gpus"}
        assert {key: job[key] for key in both} == {key: whole[key] for key in both}


def test_a_job_that_would_be_refused_today_still_opens_lists_and_is_deleted(workspace, home):
    record = write_record(home, "old", THEN)
    stored = json.loads((record / "job.json").read_text())
    stored["job"]["roles"]["worker"]["gpus"] = 4
    stored["job"]["slurm"] = {"chdir": "/"}
    (record / "job.json").write_text(json.dumps(stored))
    (workspace.path / "old.json").write_text(json.dumps(stored["job"]))
    assert "one rank for each GPU" in workspace.run("sgang", "validate", "old.json", status=2).err

    assert [(job["name"], job["gpus"]) for job in listed(workspace)] == [("old", 8)]
    assert workspace.get("old")["state"] == "Succeeded"
    workspace.run("sgang", "delete", "old")
    assert not record.exists()


def test_tables_line_up_and_have_colour_only_on_a_terminal(workspace, home):
    write_record(home, "a-rather-long-name", THEN, state="Failed", reason="\x1b[2Jcleared\x07")
    write_record(home, "b", THEN + 1)
    plain = workspace.run("sgang", "list").out
    heading, first, second = plain.splitlines()
    assert heading.index("STATE") == first.index("Failed") == second.index("Succeeded")
    assert first[heading.index("REASON") :].strip() == "cleared"
    assert "\x1b" not in plain
    on_terminal = ("script", "--quiet", "--command", "sgang list", "/dev/null")
    colour = {"TERM": "xterm", "NO_COLOR": ""}
    assert "\x1b[31mFailed\x1b[0m" in workspace.run(*on_terminal, env=colour).out
    assert "\x1b" not in workspace.run(*on_terminal, env=colour | {"NO_COLOR": "1"}).out


def test_on_a_terminal_a_log_can_only_colour_itself(workspace, home):
    lines = ["\x1b]52;c;aGk=\x07a\x1b[2Jb\x9bc\x1b]0;title\x1b\\d\x1b[", "1%\r\x1b[31m99%\tok"]
    write_log(write_record(home, "job", THEN), "worker-0.1", [(THEN, line) for line in lines])
    on_terminal = ("script", "--quiet", "--command", "sgang logs job", "/dev/null")
    shown = workspace.run(*on_terminal, env={"NO_COLOR": ""}).out
    assert shown == "[worker-0] ab cd\n[worker-0] \x1b[31m99%\tok\x1b[0m\n"
    assert lines[0] in workspace.logs()


@pytest.mark.parametrize("seed", range(3))
def test_logs_give_what_sorting_and_filtering_all_lines_would(workspace, home, seed):
    chance = random.Random(seed)
    record = write_record(home, "job", THEN)
    everything = []
    for file in ("sgang.1", "worker-0.1", "worker-0.3", "worker-1.2"):
        times = sorted(THEN + chance.randrange(100) for _ in range(chance.choice([1, 40, 900])))
        sizes = chance.choices([0, 1, 80, 16383, 70000], [9, 9, 80, 1, 1], k=len(times))
        texts = [chance.choice(["", "Loss ", "é"]) + "x" * size for size in sizes]
        write_log(record, file, list(zip(times, texts, strict=True)))
        everything += [(t, file, text) for t, text in zip(times, texts, strict=True)]
        with (record / "logs" / f"{file}.log").open("a") as log:
            log.write(f"{stamp(THEN + 200)} still being writ")
    everything.sort(key=lambda line: line[:2])

    for _ in range(15):
        options, lines = [], everything
        if chance.random() < 0.5:
            since = THEN + chance.randrange(-1, 102)
            options += ["--since", stamp(since)]
            lines = [line for line in lines if line[0] >= since]
        choice, prefix = chance.choice(
            [
                ([], ""),
                (["--role", "worker"], "worker"),
                (["--rank", "worker-0"], "worker-0"),
                (["--rank", "1"], "worker-1"),
                (["--rank", "sgang"], "sgang"),
            ]
        )
        lines = [line for line in lines if line[1].startswith(prefix)]
        if chance.random() < 0.3:
            options += ["--grep", "lOSS"]
            lines = [line for line in lines if "Loss" in line[2]]
        if (tail := chance.choice([None, 0, 1, 10, 500, 10**6])) is not None:
            options += ["-t", tail]
            lines = lines[max(len(lines) - tail, 0) :]
        out = workspace.run("sgang", "logs", "job", "--timestamps", *choice, *options).out
        wanted = [f"{stamp(t)} [{file.split('.')[0]}] {text}" for t, file, text in lines]
        same = out.splitlines() == wanted
        assert same, (choice, options)


def test_logs_take_times_as_people_write_them(workspace, home):
    record = write_record(home, "job", THEN)
    write_log(record, "worker-0.1", [(THEN - 30, "a"), (THEN, "b"), (time.time() - 3600, "c")])
    for since, wanted in {
        "2023-11-14": "abc",
        "2023-11-14 22:13": "bc",
        "2023-11-14T22:13:20.001Z": "c",
        "2023-11-15T00:13:20+02:00": "bc",
        "2023-11-14 17:13:21-0500": "c",
        "2h": "c",
        "30 min": "",
    }.items():
        out = workspace.run("sgang", "logs", "job", "--json", "--since", since).out
        assert "".join(json.loads(line)["text"] for line in out.splitlines()) == wanted, since
    for bad in ("yesterday", "14:30", "2023-02-30", "2023-11-14 25:00", "10"):
        assert (
            "--since takes" in workspace.run("sgang", "logs", "job", "--since", bad, status=2).err
        )
    error = workspace.run("sgang", "logs", "job", "--rank", "7", status=2).err
    assert "worker-0 to worker-1" in error
    error = workspace.run("sgang", "logs", "job", "--rank", "worker", status=2).err
    assert "--role worker" in error
    assert '"worker"' in workspace.run("sgang", "logs", "job", "--role", "workers", status=2).err


@pytest.mark.parametrize(
    ("line", "memory"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "gpu"),
        ("  what():  std::bad_alloc", "host"),
        ("ValueError: no room for the zoom", None),
        ("[gpu2:4711] mmap: Cannot allocate memory", "host"),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes", "gpu"),
    ],
)
def test_get_names_the_rank_that_failed_and_a_lack_of_memory(workspace, home, line, memory):
    reason = "worker-1 on gpu2 exited with status 1"
    ranks = [{"role": "worker", "index": 1, "node": "gpu2"}]
    record = write_record(home, "job", THEN, state="Failed", reason=reason, ranks=ranks)
    write_log(record, "worker-1.2", [(THEN, line), *((THEN, f"frame {i}") for i in range(20))])
    write_log(record, "worker-0.1", [(THEN + 1, "MemoryError, or my peer has gone")])
    failure = workspace.get()["failure"]
    assert (failure["rank"], failure["out_of_memory"]) == ("worker-1", memory)
    assert failure["last_lines"] == [f"frame {i}" for i in range(10, 20)]
    assert ("out of memory" in workspace.run("sgang", "get", "job").out) == bool(memory)


def test_a_node_that_is_named_after_its_gpus_runs_out_of_its_own_memory(workspace, home):
    reason = "worker-0 on gpu017 ran out of memory, and was killed by SIGKILL"
    ranks = [{"role": "worker", "index": 0, "node": "gpu017"}]
    slow = {"samples_per_second": 0.254}
    write_record(home, "job", THEN, state="Failed", reason=reason, ranks=ranks, **slow)
    text = workspace.run("sgang", "get", "job").out
    assert "out of memory on the node" in text
    assert " 0.254 samples/s" in text


def test_delete_keeps_checkpoints_unless_told_and_then_takes_nothing_else(workspace, home):
    workspace.run("sgang", "engine", workspace.write_train_job(checkpoint={"dir": "work"}))
    work = workspace.path / "work"
    for own in ("notes.txt", "events/mine", "step-by-step.md"):
        (work / own).write_text("mine")
    ledger = {"checkpoint_dir": str(work)}
    for name in ("a", "b", "c"):
        write_record(home, name, THEN, ledger=ledger)
    write_record(home, "a", THEN + 1, ledger=ledger)

    workspace.run("sgang", "delete", "a", "missing", status=2)
    [result] = json.loads(workspace.run("sgang", "delete", "a", "a", "--json").out)
    assert (result["records"], result["checkpoints"]) == (2, [str(work)])
    error = workspace.run("sgang", "delete", "b", "--checkpoints", status=2).err
    assert "also those of c" in error
    assert [job["name"] for job in listed(workspace)] == ["b", "c"]
    workspace.run("sgang", "checkpoint", "export", work, "weights.safetensors")

    workspace.run("sgang", "delete", "b", "c", "--checkpoints")
    left = sorted(str(path.relative_to(work)) for path in work.rglob("*"))
    assert left == ["events", "events/mine", "notes.txt", "step-by-step.md"]
    assert list((home / "jobs").iterdir()) == []


def test_a_default_directory_does_not_go_with_another_jobs_inside_it(workspace, home):
    places = {"sweep": "sweep", "sweep_0": "sweep/0"}
    for name, place in places.items():
        directory = workspace.write_program(f"home/checkpoints/{place}/model", "").parent
        write_record(home, name, THEN, ledger={"checkpoint_dir": str(directory)})
    error = workspace.run("sgang", "delete", "sweep", "--checkpoints", status=2).err
    assert "also those of sweep_0" in error
    workspace.run("sgang", "delete", "sweep_0", "--checkpoints")
    assert os.listdir(home / "checkpoints/sweep") == ["model"]


def test_prune_removes_only_what_ended_long_ago(workspace, home):
    now = time.time()
    gone = [
        write_record(home, "old", now - 40 * DAY),
        write_record(home, "again", now - 40 * DAY, state="Suspended"),
    ]
    kept = [
        write_record(home, "again", now - DAY),
        write_record(home, "paused", now - 40 * DAY, state="Suspended"),
        write_record(home, "long", now - 40 * DAY, heartbeat_ms=int(1000 * (now - DAY))),
        write_record(home, "newer-format", now - 40 * DAY, version=99),
    ]
    workspace.run("sgang", "prune", status=2)
    assert "such as 30d" in workspace.run("sgang", "prune", "-s", "30", status=2).err
    trial = workspace.run("sgang", "prune", "--older-than", "30d", "--dry-run", "--json").out
    assert {entry["record"] for entry in json.loads(trial)} == set(map(str, gone))
    assert all(record.exists() for record in gone)
    assert "upgrade sgang" in workspace.run("sgang", "prune", "--older-than", "30d").err
    assert set(home.glob("jobs/*/*")) == set(kept)


def test_help_has_examples(workspace):
    viewing = ("list", "get", "logs", "top job", "top node", "dashboard", "logviewer")
    for command in (*viewing, "attach", "cancel", "delete", "prune"):
        text = workspace.run("sgang", *command.split(), "--help").out
        assert "--json" in text
        assert f"  sgang {command}" in text.partition("Examples:")[2]
