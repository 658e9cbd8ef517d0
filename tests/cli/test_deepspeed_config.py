"""train.deepspeed_config, through `sgang render`."""

import json
import random
import re

import pytest

TUTORIAL = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-4}},
    "fp16": {"enabled": True},
    "zero_optimization": {"stage": 1, "offload_optimizer": {"device": "cpu"}},
}


def auto(*keys):
    return dict.fromkeys(keys, "auto")


BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
ALL_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 12, "hysteresis": 2},
    "bf16": auto("enabled"),
    "optimizer": {"type": "AdamW", "params": auto("lr", "betas", "eps", "weight_decay")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": auto("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "none", "pin_memory": True},
        "offload_param": {"device": "none"},
        "reduce_bucket_size": "auto",
    },
    "steps_per_print": 2000,
    **auto("gradient_clipping", *BATCH_KEYS),
}


def render(workspace, config, status=0, **train):
    """Of a job with up to 4 workers."""
    text = config if isinstance(config, bytes) else json.dumps(config, indent=1).encode()
    (workspace.path / "ds.json").write_bytes(text)
    job = workspace.write_job(
        roles={"worker": {"replicas": {"min": 1, "max": 4}}},
        train={"data": "d", "deepspeed_config": "ds.json", **train},
    )
    return workspace.run("sgang", "render", "--json", job, status=status)


def merged(workspace, config, **train):
    result = render(workspace, config, **train)
    assert "ds.json" not in result.out
    return json.loads(result.out)["job"]["train"], result.err


def test_the_tutorials_file_is_honoured_in_full(workspace):
    train, warnings = merged(workspace, TUTORIAL, model="bert")
    assert not warnings
    assert (train["batch"], train["micro_batch"]) == (32, 8)
    assert (train["optimizer"]["type"], train["optimizer"]["lr"]) == ("adam", 1e-4)
    assert (train["precision"], train["strategy"], train["offload"]) == ("fp16", "zero1", True)
    scale = {"dynamic": True, "initial": 65536, "window": 1000, "hysteresis": 2, "least": 1}
    assert train["loss_scale"] == scale


def test_auto_takes_the_default_and_what_is_not_honoured_is_named(workspace):
    train, warnings = merged(workspace, ALL_AUTO, model="bert")
    plain, _ = merged(
        workspace, {}, model="bert", optimizer="adamw", schedule="linear", strategy="zero3"
    )
    assert train == plain
    assert re.findall(r'ds.json:\d+:\d+: warning: "(.*)" is not honoured', warnings) == [
        "zero_optimization.offload_optimizer.pin_memory",
        "zero_optimization.reduce_bucket_size",
        "steps_per_print",
    ]


def test_auto_takes_the_jobs_value(workspace):
    own = {"batch": 48, "micro_batch": 3, "clip": 0.5, "precision": "fp16"}
    train, warnings = merged(
        workspace, ALL_AUTO, optimizer={"lr": 0.02}, schedule={"warmup": 7}, **own
    )
    assert "gives way" not in warnings
    assert {key: train[key] for key in own} == own
    assert (train["optimizer"]["lr"], train["loss_scale"]["initial"]) == (0.02, 4096)
    assert (train["schedule"]["warmup"], train["schedule"]["warmup_shape"]) == (7, "log")


def test_a_value_wins_over_the_jobs_and_says_so(workspace):
    train, warnings = merged(
        workspace,
        {"optimizer": {"type": "Adam"}, "bf16": {"enabled": True}, "gradient_cliping": 1},
        optimizer={"type": "sgd", "momentum": 0.9},
        precision="fp16",
        loss_scale=128,
    )
    assert (train["optimizer"]["type"], train["precision"]) == ("adam", "bf16")
    lost = re.findall(r"job.yaml:\d+:\d+: warning: train.(\S+) gives way", warnings)
    assert lost == ["optimizer.type", "optimizer.momentum", "precision", "loss_scale"]
    assert 'did you mean "gradient_clipping"?' in warnings


@pytest.mark.parametrize(
    ("given", "own", "wanted"),
    [
        ((64, 4, 4), {}, (64, 4)),
        ((64, 4, None), {}, (64, 4)),
        ((64, None, 2), {}, (64, 8)),
        ((None, 4, 3), {"batch": 100}, (48, 4)),
        ((30, None, None), {}, (30, None)),
        (("auto", 4, "auto"), {"batch": 100}, (100, 4)),
        (("auto", "auto", 2), {"micro_batch": 5}, (40, 5)),
        (("auto", "auto", 2), {}, (128, 16)),
        ((None, 4, 2), {"reproducible": True}, (32, None)),
    ],
)
def test_two_of_the_batch_keys_give_the_third(workspace, given, own, wanted):
    train, _ = merged(workspace, dict(zip(BATCH_KEYS, given, strict=True)), **own)
    assert (train["batch"], train.get("micro_batch")) == wanted


@pytest.mark.parametrize(
    ("kind", "params", "wanted"),
    [
        ("Adam", {"weight_decay": 0.1}, ("adamw", 0.1)),
        ("Adam", {"weight_decay": 0.1, "adam_w_mode": False}, ("adam", 0.1)),
        ("AdamW", {}, ("adamw", 0)),
        ("AdamW", {"torch_adam": True}, ("adamw", 0.01)),
        ("SGD", {"weight_decay": 0.1, "momentum": 0.5}, ("sgd", 0.1)),
    ],
)
def test_weight_decay_is_deepspeeds(workspace, kind, params, wanted):
    train, warnings = merged(workspace, {"optimizer": {"type": kind, "params": params}})
    assert (train["optimizer"]["type"], train["optimizer"]["weight_decay"]) == wanted
    assert not warnings


@pytest.mark.parametrize(
    ("kind", "params", "lr", "schedule"),
    [
        ("WarmupLR", {}, 0.5, ["constant", 1000, "log", 0]),
        (
            "WarmupLR",
            {"warmup_max_lr": 0.25, "warmup_num_steps": 1, "warmup_type": "linear"},
            0.25,
            ["constant", 2, "linear", 0],
        ),
        (
            "WarmupDecayLR",
            {"total_num_steps": 5000, "warmup_min_lr": 1e-5},
            0.001,
            ["linear", 1000, "log", 1e-5, 1e-5, 5000],
        ),
        (
            "WarmupCosineLR",
            {"total_num_steps": 90, "warmup_num_steps": 9, "warmup_min_ratio": 0.5},
            0.5,
            ["cosine", 9, "log", 0.25, 5e-5, 90],
        ),
    ],
)
def test_a_scheduler_has_deepspeeds_defaults(workspace, kind, params, lr, schedule):
    train, warnings = merged(
        workspace,
        {
            "optimizer": {"type": "Adam", "params": {"lr": 0.5}},
            "scheduler": {"type": kind, "params": params},
        },
    )
    assert (train["optimizer"]["lr"], list(train["schedule"].values())) == (lr, schedule)
    assert ('"optimizer.params.lr" is not honoured' in warnings) == (lr != 0.5)


def test_only_allreduce_compresses(workspace):
    config = {"communication_data_type": "bf16"}
    assert merged(workspace, config)[0]["compression"] == "bf16"
    train, warnings = merged(workspace, config, strategy="zero2")
    assert "compression" not in train
    assert '"communication_data_type" is not honoured' in warnings


def test_a_file_reads_the_same_however_it_was_saved(workspace):
    text = json.dumps(TUTORIAL, indent="\t")
    for saved in (
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        ('/* a\n "b */' + text.replace(",\n", ', // "c\n').replace("{\n", "{# d\n")).encode(),
        text.replace("true", "True,").encode(),
    ):
        assert merged(workspace, saved) == merged(workspace, TUTORIAL)


def test_a_mistake_is_refused_with_its_place_in_the_file(workspace):
    for config, message in (
        (dict(zip(BATCH_KEYS, (64, 4, 2), strict=True)), "2:22: .* 64 is not 4 x 2 x 4"),
        (dict(zip(BATCH_KEYS, (60, 4), strict=False)), "2:22: .* 60 is not 4 x N x 4"),
        ({"optimizer": {"type": "Lamb"}}, '3:11: optimizer.type cannot be "Lamb"'),
        ({"optimizer": {"params": {"lr": -1}}}, "4:10: .*lr must be a number above 0"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "6:14: .* both enabled"),
        ({"fp16": True}, "2:10: fp16 must be a JSON object"),
        ({"zero_optimization": {"stage": 4}}, "3:12: zero_optimization.stage must be"),
        (b"[]", "1:1: .* must be a JSON object"),
        (b'{"a": 1,\n"a": 2}', "2:1: duplicate key"),
        (b" " * 300_000, "1:1: .* limit of 256 KiB"),
    ):
        assert re.search(f"/ds.json:{message}", render(workspace, config, status=2).err)
    missing = render(workspace, {}, status=2, deepspeed_config="${HOME}/no.json").err
    assert re.match(rf"job.yaml:\d+:\d+: cannot open {workspace.path}/no.json", missing)


def test_any_file_gives_a_job_that_can_be_stored_or_a_refusal(workspace):
    chance = random.Random(1)
    values = ["0", "1", "4", "0.5", "1e99", "true", "false", "null", '"auto"', "[]", "{}", "/*"]
    accepted = 0
    for _ in range(150):
        parts = re.split(r'(?<=: )("\w+"|[\w.]+)', json.dumps(ALL_AUTO))
        for index in chance.sample(range(1, len(parts), 2), 2):
            parts[index] = chance.choice(values)
        result = render(workspace, "".join(parts).encode(), status=None)
        if result.status != 0:
            assert result.status == 2
            assert re.search(r"/ds.json:1:\d+: ", result.err)
            continue
        accepted += 1
        job = json.loads(result.out)["job"]
        again = workspace.run("sgang", "render", "--json", "/dev/stdin", stdin=json.dumps(job))
        assert json.loads(again.out)["job"] == job
    assert accepted > 10
