"""Records of jobs that have ended, made without running them."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness.paths import ROOT

[MODEL] = (ROOT / "tests/cli/stored-v1/home/jobs/stored").iterdir()
FILES = {path.name: path.read_text() for path in MODEL.iterdir() if path.is_file()}


def stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def write_record(home: Path, name: str, seconds: float, **changes: Any) -> Path:
    """One that was submitted and ended at that time, with those changes to its status.

    Its `project` is by default the folder that holds the home.
    """
    unique = stamp(seconds).replace("-", "").replace(":", "") + "-abcdef"
    record = home / "jobs" / name / unique
    (record / "logs").mkdir(parents=True)
    job, status = json.loads(FILES["job.json"]), json.loads(FILES["status.json"])
    job["id"], job["job"]["name"] = f"{name}/{unique}", name
    job["directory"] = str(changes.pop("project", home.parent))
    for event in status["events"]:
        event["time_ms"] = int(1000 * seconds)
    status["heartbeat_ms"] = status["ledger"]["first_started_ms"] = int(1000 * seconds)
    status["ledger"] |= {"checkpoint_dir": ""} | changes.pop("ledger", {})
    written = {"job.json": json.dumps(job), "status.json": json.dumps(status | changes)}
    for file, text in (FILES | written).items():
        (record / file).write_text(text)
    return record


def write_log(record: Path, file: str, lines: list[tuple[float, str]]) -> None:
    text = "".join(f"{stamp(seconds)} {line}\n" for seconds, line in lines)
    (record / "logs" / f"{file}.log").write_text(text)
