"""Each model and strategy on the GPU, against the same job on CPUs."""

import re

import numpy as np
import pytest
from safetensors.numpy import load

from harness.gpu_jobs import train, write_model_job

STRATEGIES = ("allreduce", "zero1", "zero2", "zero3", "ps")


def distance(weights, others):
    return np.sqrt(sum(np.sum((weights[name] - others[name]) ** 2) for name in weights))


@pytest.mark.parametrize("model", ["mlp", "cnn", "bert"])
def test_every_strategy_gives_the_cpus_weights(cluster, gpus, model):
    # Adam would turn the rounding of a gradient that should be zero into a whole step.
    sgd = {"optimizer": {"type": "sgd", "lr": 0.05, "momentum": 0.9}}
    still = {"optimizer": {"type": "sgd", "lr": 1e-30}, "steps": 1}
    start = load(train(cluster, write_model_job(cluster, "start", model, 0, 1, still)))
    wanted = load(train(cluster, write_model_job(cluster, "cpus", model, 0, 2, sgd)))
    for strategy in STRATEGIES:
        job = write_model_job(cluster, strategy, model, gpus, 2, sgd | {"strategy": strategy})
        error = distance(load(train(cluster, job)), wanted) / distance(start, wanted)
        assert error < 0.02, strategy
        transports = {rank["transport"] for rank in cluster.get(strategy)["ranks"]}
        assert ("nccl" in transports) == (gpus == 1 and strategy != "ps")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("model", ["mlp", "cnn", "bert"])
def test_sixteen_bits_learn_as_fp32_does(cluster, gpus, model, precision):
    losses = {}
    for name, strategy in (("fp32", "allreduce"), (precision, "zero3")):
        settings = {"precision": name, "strategy": strategy, "steps": 250, "evaluate_every": 5}
        train(cluster, write_model_job(cluster, name, model, gpus, 1, settings))
        losses[name] = list(map(float, re.findall(r"test loss ([\d.]+)", cluster.logs(name))))
    gain = losses["fp32"][0] - losses["fp32"][-1]
    assert gain > 0.1
    assert losses[precision][-1] == pytest.approx(losses["fp32"][-1], abs=0.1 * gain)
