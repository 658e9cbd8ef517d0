"""train.deepspeed_config, through `sgang render`."""

import functools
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


def render(workspace, config, status=0, sets=(), **train):
    """Of a job with up to 4 workers."""
    text = config if isinstance(config, bytes) else json.dumps(config, indent=1).encode()
    (workspace.path / "ds.json").write_bytes(text)
    job = workspace.write_job(
        roles={"worker": {"replicas": {"min": 1, "max": 4}}},
        train={"data": "d", "deepspeed_config": "ds.json", **train},
    )
    options = [f"--set=train.{assignment}" for assignment in sets]
    return workspace.run("sgang", "render", "--json", job, *options, status=status)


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


def test_auto_takes_the_default_and_what_only_tunes_is_named(workspace):
    train, warnings = merged(workspace, ALL_AUTO, model="bert")
    plain, _ = merged(
        workspace,
        auto("gradient_clipping"),
        model="bert",
        optimizer="adamw",
        schedule="linear",
        strategy="zero3",
    )
    assert train == plain
    assert re.findall(r'ds.json:\d+:\d+: warning: "(.*)" is not used', warnings) == [
        "zero_optimization.offload_optimizer.pin_memory",
        "zero_optimization.reduce_bucket_size",
        "steps_per_print",
    ]


def test_auto_takes_the_jobs_value(workspace):
    own = {"batch": 48, "micro_batch": 3, "clip": 0.5, "precision": "fp16"}
    train, _ = merged(workspace, ALL_AUTO, optimizer={"lr": 0.02}, schedule={"warmup": 7}, **own)
    assert {key: train[key] for key in own} == own
    assert (train["optimizer"]["lr"], train["loss_scale"]["initial"]) == (0.02, 4096)
    assert (train["schedule"]["warmup"], train["schedule"]["warmup_shape"]) == (7, "log")


FULL = {
    "train_batch_size": 64,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 0.5, "eps": 1e-6}},
    "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": 9, "cos_min_ratio": 0.5}},
    "fp16": {"enabled": True, "hysteresis": 3},
    "zero_optimization": {"stage": 2, "cpu_offload": True},
}


@pytest.mark.parametrize(
    ("assignment", "wanted"),
    [
        ("optimizer.lr=0.25", {"optimizer.lr": 0.25, "schedule.final_lr": 0.125}),
        ("optimizer=sgd", {"optimizer.type": "sgd", "optimizer.lr": 0.5}),
        ("optimizer.weight_decay=0.1", {"optimizer.type": "adamw"}),
        ("batch=256", {"batch": 256, "micro_batch": 32}),
        ("precision=bf16", {"precision": "bf16"}),
        ("strategy=allreduce", {"strategy": "allreduce"}),
        ("schedule.type=constant", {"schedule.type": "constant", "schedule.warmup": 1000}),
        ("schedule.warmup=2", {"schedule.warmup": 2, "schedule.steps": 9}),
        ("clip=0", {"clip": None}),
    ],
)
def test_set_wins_over_the_file(workspace, assignment, wanted):
    train, _ = merged(workspace, FULL, sets=[assignment])
    assert {key: functools.reduce(dict.get, key.split("."), train) for key in wanted} == wanted


def test_the_job_file_may_repeat_a_value_and_not_contradict_it(workspace):
    same = {"batch": 64, "optimizer": {"lr": "5e-1"}, "offload": "yes", "precision": "FP16"}
    assert merged(workspace, FULL, **same) == merged(workspace, FULL)
    for own in ({"batch": 32}, {"optimizer": "sgd"}, {"precision": "bf16"}, {"strategy": "ps"}):
        message = render(workspace, FULL, status=2, **own).err
        assert re.match(r"job.yaml:\d+:\d+: train\.\S+ is .*/ds.json:\d+:\d+ makes it", message)


def test_gradients_are_clipped_at_1_unless_something_says_otherwise(workspace):
    assert merged(workspace, {})[0]["clip"] == 1
    assert merged(workspace, {}, clip=3)[0]["clip"] == 3
    assert "clip" not in merged(workspace, {"gradient_clipping": 0})[0]


def nested(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    return value


@pytest.mark.parametrize(
    ("path", "neutral", "other"),
    [
        ("optimizer.params.nesterov", False, True),
        ("optimizer.params.bias_correction", True, False),
        ("optimizer.params.dampening", 0.0, 0.1),
        ("fp16.consecutive_hysteresis", False, True),
        ("zero_optimization.zero_quantized_gradients", False, True),
        ("data_types.grad_accum_dtype", "fp32", "bf16"),
        ("gradient_allreduce_op", "mean", "sum"),
        ("data_efficiency", {"enabled": False, "seed": 1}, {"enabled": True}),
        ("tensor_parallel", None, {"autotp_size": 2}),
    ],
)
def test_a_key_that_the_engine_lacks_must_change_nothing(workspace, path, neutral, other):
    assert merged(workspace, nested(path, neutral))[1] == ""
    assert f"{path} changes the result" in render(workspace, nested(path, other), status=2).err


@pytest.mark.parametrize(
    ("given", "own", "wanted"),
    [
        ((64, 4, 4), {}, (64, 4)),
        ((64, 4, None), {}, (64, 4)),
        ((64, None, 2), {}, (64, 8)),
        ((None, 4, 3), {}, (48, 4)),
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
            "WarmupDecayLR",
            {"total_num_steps": 1000, "warmup_min_lr": 1e-5},
            1e-3,
            ["linear", 1000, "log", 1e-5, 1e-5, 1000],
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
    assert (train["optimizer"]["lr"], list(train["schedule"].values())) == (lr, [*schedule, True])
    assert ('"optimizer.params.lr" is not used' in warnings) == (lr != 0.5)


def test_only_allreduce_compresses(workspace):
    config = {"communication_data_type": "bf16"}
    assert merged(workspace, config)[0]["compression"] == "bf16"
    assert "compression" not in merged(workspace, config, strategy="zero2", precision="bf16")[0]
    assert "only the strategy allreduce" in render(workspace, config, 2, strategy="zero2").err


def test_a_file_reads_the_same_however_it_was_saved(workspace):
    text = json.dumps(TUTORIAL, indent="\t")
    for saved in (
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        ('/* a\n "b */' + text.replace(",\n", ', // "c\n').replace("{\n", "{# d\n")).encode(),
        text.replace("true", "true,").encode(),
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
        (nested("optimizer.params.weight_dekay", 1), '4:4: .* did you mean "weight_decay"'),
        (nested("optimizer.params.momentum", 0.9), '4:4: unknown key "momentum"'),
        (nested("zero_optimization.overlap_com", True), '3:3: .* did you mean "overlap_comm"'),
        ({"stage": 2, "zero_optimization": {}}, "2:2: .* stage belongs inside zero_optimization"),
        (nested("scheduler.params.warmup_num_steps", 5), "2:2: scheduler needs a type"),
        ({"gradient_clipping": None}, "2:2: gradient_clipping must be a number"),
        (b'{"train_batch_size": 1,024}', "1:24: not valid JSON: a number has a decimal point"),
        (b'{"train_batch_size": 1.000}', "1:22: .* may mark decimals or thousands"),
        (b'config = {"train_batch_size": 8}', "1:1: not valid JSON"),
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


def test_a_micro_batch_that_is_set_takes_the_files_place_in_the_batch(workspace):
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    train, _ = merged(workspace, config, sets=["micro_batch=16"])
    assert (train["batch"], train["micro_batch"]) == (16 * 2 * 4, 16)


def test_a_model_in_one_part_and_a_seed_are_accepted(workspace):
    config = {"tensor_parallel": {"autotp_size": 1}, "pipeline": {}, "seed": 42}
    assert merged(workspace, config)[0]["seed"] == 42
    for split in ({"tensor_parallel": {"tp": {"tp_size": 2}}}, {"pipeline": {"stages": 2}}):
        assert "the engine does not have it" in render(workspace, split, status=2).err
