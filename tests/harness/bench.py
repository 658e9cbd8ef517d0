"""What the benchmarks have in common."""

import argparse
import json
import os
import socket
import statistics
import sys
from typing import Any

Row = dict[str, Any]


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print one list, for programs")
    return parser


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def two_cores() -> list[int]:
    """Two of our CPUs that are not threads of one core, if there are such."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as file:
            cores.setdefault(file.read(), cpu)
    chosen = list(cores.values()) if len(cores) > 1 else sorted(os.sched_getaffinity(0))
    if len(chosen) < 2:
        sys.exit("this benchmark needs two CPUs")
    return chosen[:2]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def peer_python() -> str:
    return os.environ["SGANG_PEER_PYTHON"]


def peer_environment() -> dict[str, str]:
    """PyTorch's best settings for one core a rank."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    return inherited | {
        "OMP_NUM_THREADS": "1",
        "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
        "MALLOC_MMAP_THRESHOLD_": str(4 << 30),
        "GLOO_SOCKET_IFNAME": "lo",
    }


def compare(
    case: str, peer: str, ours: list[float], theirs: list[float], unit: str, **more: Any
) -> Row:
    """A row of medians. For a rate more is better, and for anything else less."""
    mine, other = statistics.median(ours), statistics.median(theirs)
    return {
        "case": case,
        "peer": peer,
        "ours": round(mine, 2),
        "theirs": round(other, 2),
        "unit": unit,
        "ratio": round(mine / other if unit.endswith("/s") else other / mine, 3),
        **more,
    }


def report(rows: list[Row], as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *([str(row.get(key, "")) for key in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(c.ljust(w) for c, w in zip(line, widths, strict=True)).rstrip())
