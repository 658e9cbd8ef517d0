"""A directory in which a test acts as a user would."""

import gzip
import json
import os
import struct
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from harness.paths import SGANG

T = TypeVar("T")
Argument = str | int | Path
MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np")


@dataclass
class Result:
    status: int
    out: str
    err: str


def wait_for(
    condition: Callable[[], T | None], what: str, seconds: float = 60, interval: float = 0.05
) -> T:
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still waiting for {what} after {seconds} s")
        time.sleep(interval)
    return value


def write_idx(path: Path, values: NDArray[np.uint8]) -> None:
    header = struct.pack(f">I{values.ndim}I", 0x800 + values.ndim, *values.shape)
    content = header + values.tobytes()
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def write_data(directory: Path, samples: int = 500, side: int = 12, seed: int = 0) -> None:
    """Noisy copies of ten patterns."""
    random = np.random.default_rng(seed)
    patterns = random.integers(0, 128, (10, side, side), dtype=np.uint8)
    directory.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", samples), ("t10k", 100)):
        labels = random.integers(0, 10, count, dtype=np.uint8)
        images = patterns[labels] + random.integers(0, 128, (count, side, side), dtype=np.uint8)
        write_idx(directory / f"{split}-images-idx3-ubyte", images)
        write_idx(directory / f"{split}-labels-idx1-ubyte.gz", labels)


class Workspace:
    """Runs commands outside any cluster."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.env = {
            **os.environ,
            # A job's setup is a login shell, which must not run the profile of whoever is testing.
            "HOME": str(path),
            "SGANG_HOME": str(path / "home"),
            "XDG_CONFIG_HOME": str(path / "config"),
            "PATH": f"{SGANG.parent}:{os.environ['PATH']}",
        }

    def execute(self, argv: list[str], env: dict[str, str], stdin: str, seconds: float) -> Result:
        done = subprocess.run(
            argv,
            cwd=self.path,
            env={**self.env, **env},
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=seconds,
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def run(
        self,
        *argv: Argument,
        status: int | None = 0,
        env: dict[str, str] | None = None,
        stdin: str = "",
        seconds: float = 120,
    ) -> Result:
        """Asserts the exit status, unless `status` is None."""
        result = self.execute([str(a) for a in argv], env or {}, stdin, seconds)
        assert status in (None, result.status), (
            f"{argv} exited with {result.status}, not {status}\n{result.out}\n{result.err}"
        )
        return result

    def write_program(self, name: str, text: str) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    def path_with(self, *directories: Argument) -> dict[str, str]:
        """A PATH that starts with these."""
        first = [str(self.path / str(directory)) for directory in directories]
        return {"PATH": ":".join([*first, self.env["PATH"]])}

    def write_job(self, name: str = "job", **sections: Any) -> str:
        (self.path / f"{name}.yaml").write_text(json.dumps({"name": name, **sections}, indent=1))
        return f"{name}.yaml"

    def write_train_job(
        self,
        name: str = "job",
        worker: dict[str, Any] | None = None,
        train: dict[str, Any] | None = None,
        checkpoint: dict[str, Any] | None = None,
        servers: int = 0,
        **sections: Any,
    ) -> str:
        """A small model on generated data, with its checkpoints in NAME.ckpt."""
        if not (self.path / "data").exists():
            write_data(self.path / "data")
        return self.write_job(
            name,
            roles={"worker": worker or {}} | ({"ps": {"replicas": servers}} if servers else {}),
            train={"data": "data", "steps": 20, "batch": 32, **(train or {})},
            checkpoint={"dir": f"{name}.ckpt", **(checkpoint or {})},
            **sections,
        )

    def get(self, name: str = "job") -> Any:
        return json.loads(self.run("sgang", "get", name, "--json").out)

    def logs(self, name: str = "job") -> str:
        return self.run("sgang", "logs", name).out

    def wait_until(
        self, test: Callable[[Any], object], name: str = "job", seconds: float = 60
    ) -> Any:
        """The job's first status that passes the test."""
        try:
            return wait_for(lambda: job if test(job := self.get(name)) else None, name, seconds)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.get(name)}\n{self.logs(name)}") from None

    def saved_steps(self, name: str = "job") -> list[int]:
        listing = self.run("sgang", "checkpoint", "list", f"{name}.ckpt", "--json").out
        return [entry["step"] for entry in json.loads(listing)]

    def export(self, name: str = "job") -> bytes:
        self.run("sgang", "checkpoint", "export", f"{name}.ckpt", f"{name}.safetensors")
        return (self.path / f"{name}.safetensors").read_bytes()

    def undisturbed(self, job_file: str, steps: int) -> bytes:
        """The export after one worker has trained that job for so many steps."""
        self.run(
            *("sgang", "engine", job_file, "--fresh", "--set", "checkpoint.dir=undisturbed.ckpt"),
            *("--set", f"train.steps={steps}", "--set", "checkpoint.every=1d"),
            *("--set", "env.SGANG_FAULTS=null", "--set", "name=undisturbed"),
            *("--set", "train.strategy=allreduce", "--set", "roles={worker: {}}"),
            seconds=600,
        )
        return self.export("undisturbed")
