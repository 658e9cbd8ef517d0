"""sgang.Run against plain PyTorch, on a sample of the programs that differential/check.py draws."""

from pathlib import Path

from harness.paths import ROOT

FOLDER = Path(__file__).parent / "differential"


def check_seeds(workspace, python, package, script, count):
    env = {**package, "PYTHONPATH": f"{package['PYTHONPATH']}:{ROOT / 'tests'}"}
    out = workspace.run(python, "-B", FOLDER / script, 0, count - 1, env=env, seconds=800).out
    assert f"{count} of {count} seeds passed" in out


def test_drawn_programs_end_with_plain_pytorchs_weights(workspace, python, package):
    check_seeds(workspace, python, package, "check.py", 32)


def test_a_lost_sample_or_a_repeated_step_would_be_noticed(workspace, python, package):
    check_seeds(workspace, python, package, "sensitivity.py", 10)
