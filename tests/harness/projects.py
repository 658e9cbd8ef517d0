"""A folder with a job file, in which a test works as that project's user."""

import json
from typing import Any

from harness.workspace import Argument, Result, Workspace

# Its "model" lists what it has been trained on, and its result is a copy of that.
TRAIN = """\
echo "$(cat corpus)$1" >> "$SGANG_CHECKPOINT_DIR/model"
cp "$SGANG_CHECKPOINT_DIR/model" result
"""


class Project:
    def __init__(self, workspace: Workspace, folder: str, **sections: Any) -> None:
        self.workspace = workspace
        self.path = workspace.path / folder
        self.path.mkdir(parents=True, exist_ok=True)
        self.write("corpus", self.path.name)
        self.write("train.sh", TRAIN)
        job = {"name": "train", "command": ["bash", "train.sh"], "restart": {"policy": "never"}}
        self.write("job.yaml", json.dumps(job | sections, indent=1))

    def write(self, name: str, text: str) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def sgang(self, *words: Argument, status: int = 0, env: dict[str, str] | None = None) -> Result:
        return self.workspace.run("env", "-C", self.path, "sgang", *words, status=status, env=env)

    def get(self, name: str = "train") -> Any:
        return json.loads(self.sgang("get", name, "--json").out)

    def train(self, *options: str, env: dict[str, str] | None = None) -> list[str]:
        """Runs the job, and gives its result."""
        self.sgang("run", *options, "job.yaml", env=env)
        return (self.path / "result").read_text().split()

    def refusal(self, *options: str, env: dict[str, str] | None = None) -> str:
        return self.sgang("submit", *options, "job.yaml", status=2, env=env).err
