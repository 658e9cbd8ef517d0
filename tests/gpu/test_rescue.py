"""Loops on PyTorch's own NCCL lose no step, and end with an undisturbed run's bytes."""

import pytest

from harness.trials import Trial


def trial_of(cluster, python, gpus, **options):
    return Trial(cluster, python, "loop.py", gpus=gpus, steps=16, **options)


@pytest.mark.parametrize("style", ["ddp", "manual"])
def test_kills_lose_no_step(cluster, python, gpus, style):
    faults = [(3, "backward", [1], "kill"), (7, "updated", [0], "kill")]
    faults.append((11, "evaluating", [1], "kill"))
    trial = trial_of(cluster, python, gpus, style=style)
    assert trial.run(faults, seconds=200).repeated == [0, 0, 0]


def test_a_lost_node_and_a_preemption_lose_no_step(cluster, python, gpus):
    faults = [(4, "forward", [1], "node"), (10, "end", [0], "preempt")]
    trial = trial_of(cluster, python, gpus, style="ddp", workers=2)
    assert trial.run(faults, seconds=200).repeated == [0, 0]


def test_fsdp2_goes_on(cluster, python, gpus):
    pytest.importorskip("torch", minversion="2.6", reason="FSDP2 needs PyTorch 2.6")
    trial = trial_of(cluster, python, gpus, style="fsdp2")
    trial.run([(5, "backward", [1], "kill"), (11, "forward", [0], "kill")], seconds=200)
    assert trial.struck() == 2
