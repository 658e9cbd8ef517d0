"""What sgang.Run must not lose, under a stand-in for the supervisor."""

from harness.paths import BUILD, ROOT


def test_outages_and_early_exits(workspace, python, package):
    env = package | {
        "PYTHONPATH": f"{package['PYTHONPATH']}:{ROOT / 'tests'}",
        "SGANG_LIBRARY": str(BUILD / "lib/libsgang.so.1"),
    }
    assert "\nOK" in workspace.run(python, "losses.py", env=env, seconds=600).err
