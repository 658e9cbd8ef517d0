"""The portable tarball and the wheel, and the job that shows an installation to work."""

import re
from pathlib import Path

from harness.paths import BUILD, ROOT
from harness.workspace import Workspace

LOG_LIBRARIES = {"SGANG_LOG_LIBRARIES": "1"}


def tarball() -> Path:
    [path] = (BUILD / "packages").glob("sgang-*-portable-*.tar.gz")
    return path


def wheel() -> Path:
    [path] = (BUILD / "packages").glob("sgang-*-py3-none-manylinux_2_28_x86_64.whl")
    return path


def readme(words: str) -> str:
    """The README's script that has these words."""
    scripts = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    [script] = [script for script in scripts if words in script]
    return str(script)


def run_readme_job(workspace: Workspace, sgang: str | Path, env: dict[str, str]) -> str:
    """Runs it in a sandbox, and returns what it has printed and logged."""
    script = readme("cat > job.yaml") + "sgang logs fashion; sgang get fashion --json >status.json"
    done = workspace.run(sgang, "sandbox", "--", "bash", "-ec", script, env=env, seconds=600)
    status = (workspace.path / "status.json").read_text()
    assert re.search(r'"resumed_from": 469\b', status), status
    assert re.search(r'"step": 938\b', status), status
    assert (workspace.path / "weights.safetensors").stat().st_size > 4 * 397_510
    return done.out + done.err


def libraries_used(output: str) -> set[tuple[str, str]]:
    """Such as ("site's", "UCX"), from what SGANG_LOG_LIBRARIES has made processes say."""
    return set(re.findall(r"sgang: using the (site's|bundled) (\w+)", output))
