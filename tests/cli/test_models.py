"""BERT, the user's own model, and what the engine reports."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.paths import ROOT
from harness.workspace import MPIRUN, write_data

TINY = {"layers": 1, "heads": 2, "hidden": 32, "feed_forward": 48, "vocabulary_size": 300}


def test_bert_learns_from_text_and_starts_again_from_its_export(workspace):
    text = (ROOT / "README.md").read_text()
    for name in ("train.txt", "test.txt"):
        (workspace.path / name).write_text(text)
    train = {"model": "bert", "data": "train.txt", "test_data": "test.txt", "steps": 60}
    first = train | {"bert": TINY | {"sequence": 32}, "optimizer": {"lr": 0.003}}
    job = workspace.write_job(train=first | {"evaluate_every": 5}, checkpoint={"dir": "job.ckpt"})
    losses = re.findall(r"test loss ([\d.]+)", workspace.run("sgang", "engine", job).err)
    assert float(losses[-1]) < float(losses[0]) - 0.3

    workspace.run("sgang", "checkpoint", "export", "job.ckpt", "out/")
    config = json.loads((workspace.path / "out/config.json").read_text())
    assert (config["hidden_size"], config["intermediate_size"]) == (32, 48)
    # A rate so low that it changes nothing.
    again = {"bert": {"pretrained": "out", "sequence": 32}, "optimizer": {"lr": 1e-20}, "steps": 1}
    job = workspace.write_job("again", train=train | again | {"strategy": "zero3"})
    log = workspace.run(*MPIRUN, 2, "sgang", "engine", job).err
    assert re.findall(r"test loss ([\d.]+)", log) == losses[-1:]


@pytest.mark.parametrize(
    ("train", "first", "second", "kept"),
    [
        ({"data": "a.csv"}, "x,kind\n1,b\n2,c\n", "x,kind\n1,a\n2,c\n", "classes.txt"),
        ({"data": "a.txt", "model": "bert", "bert": TINY}, "a b c", "d e f", "vocab.txt"),
    ],
)
def test_not_even_resume_gives_classes_or_tokens_other_numbers(
    workspace, train, first, second, kept
):
    job = workspace.write_job(train=train | {"steps": 1}, checkpoint={"dir": "job.ckpt"})
    (workspace.path / train["data"]).write_text(first)
    workspace.run("sgang", "engine", job)
    (workspace.path / train["data"]).write_text(second)
    assert kept in workspace.run("sgang", "engine", job, "--resume", status=2).err
    workspace.run("sgang", "checkpoint", "export", "job.ckpt", "out/")
    assert {"b", "c"} <= set((workspace.path / "out" / kept).read_text().split())


def test_the_zoos_template_builds_and_trains_the_same_under_zero3(workspace):
    workspace.run("sgang", "zoo", "init")
    workspace.run("sgang", "zoo", "build")
    write_data(workspace.path / "data")
    engine = ("sgang", "engine", "job.yaml", "--set", "train.data=data")
    engine += ("--set", "train.optimizer={type: sgd, lr: 0.1}", "--set", "train.epochs=5")
    log = workspace.run(*engine, "--set", "checkpoint.dir=one.ckpt").err
    assert float(re.findall(r"test accuracy ([\d.]+)", log)[-1]) > 90
    sharded = ("--set", "checkpoint.dir=three.ckpt", "--set", "train.strategy=zero3")
    workspace.run(*MPIRUN, 3, *engine, *sharded)
    one, three = load(workspace.export("one")), load(workspace.export("three"))
    assert np.any(one["activation.slope"] != 0.25)
    for name, tensor in one.items():
        np.testing.assert_allclose(three[name], tensor, atol=1e-5)


def test_tensorboard_reads_what_the_log_says(workspace):
    train = {"precision": "fp16", "loss_scale": {"initial": 2**24}, "schedule": {"warmup": 100}}
    log = workspace.run("sgang", "engine", workspace.write_train_job(train=train)).err
    events = EventAccumulator(str(workspace.path / "job.ckpt/events")).Reload()
    last = {tag: events.Scalars(tag)[-1] for tag in events.Tags()["scalars"]}
    assert {event.step for event in last.values()} == {20}

    logged = re.search(
        r"step 20/20: loss (?P<loss>\S+), \d+ samples/s, accuracy \S+, lr (?P<learning_rate>\S+), "
        r"loss scale (?P<loss_scale>\S+), (?P<skipped_steps>\d+) skipped, memory \d+ MiB",
        log,
    ).groupdict()
    for name, value in logged.items():
        assert last[f"train/{name}"].value == pytest.approx(float(value), rel=1e-3)
    assert int(logged["skipped_steps"]) > 0
    assert f"test accuracy {100 * last['test/accuracy'].value:.2f}%" in log
    assert last["train/samples_per_second"].value > 0
    assert last["memory/host_mib"].value > 0


def test_a_job_that_asks_for_a_gpu_and_finds_none_fails(workspace):
    job = workspace.write_train_job(worker={"gpus": 1})
    refusal = workspace.run("sgang", "engine", job, env={"CUDA_VISIBLE_DEVICES": "-1"}, status=2)
    assert "the job asks for a GPU, and this rank cannot use one" in refusal.err
    assert not list(workspace.path.glob("job.ckpt/step-*"))
