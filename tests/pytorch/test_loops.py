"""sgang.Run beside plain PyTorch, under a stand-in for the supervisor."""

import pytest

from harness.paths import BUILD, ROOT


@pytest.mark.parametrize(
    "program",
    [
        "growth.py",
        "position.py",
        "loops.py",
        "refused.py",
        "resumes.py",
        "stops.py",
        "signalled.py",
        "streams.py",
    ],
)
def test_scenarios(workspace, python, package, program):
    env = package | {
        "PYTHONPATH": f"{package['PYTHONPATH']}:{ROOT / 'tests'}",
        "SGANG_LIBRARY": str(BUILD / "lib/libsgang.so.1"),
    }
    assert "\nOK" in workspace.run(python, program, env=env, seconds=600).err
