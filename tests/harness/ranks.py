"""A program that reports its rank's environment, and the reading of its reports."""

import json
import re
import sys
from pathlib import Path
from typing import Any

PROGRAM = """
import json, os, sys
report = {**os.environ, "arguments": sys.argv[1:], "cwd": os.getcwd()}
name = f"report-{os.environ['SLURM_PROCID']}-{os.getpid()}.json"
with open(os.path.join(os.environ.get("REPORTS", "."), name), "w") as file:
    json.dump(report, file)
"""
REPORT = [sys.executable, "report.py"]


def take_reports(directory: Path) -> list[dict[str, Any]]:
    """By task. They are removed, for the next run."""
    paths = sorted(directory.glob("report-*.json"), key=lambda p: int(p.name.split("-")[1]))
    reports = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return reports


def column(reports: list[dict[str, Any]], name: str) -> list[Any]:
    return [report.get(name) for report in reports]


def assert_reduced(output: str, ranks: int) -> None:
    """That a template's program ran once for each rank, and that they all took part in its sum."""
    found = re.findall(r"rank (\d+) of (\d+): the ranks add up to (\d+)", output)
    total = ranks * (ranks + 1) // 2
    assert sorted(found) == [(str(r), str(ranks), str(total)) for r in range(ranks)], output
