"""`sgang train --dry-run`, which needs no Slurm."""

import json
import random
import re

import pytest

from harness.elasticdl import tutorial_flags

LEAST = ("--job_name=j", "--model_def=mlp", "--training_data=d")


def translate(workspace, *flags):
    """The job, as read back from the file that a dry run prints, and the warnings."""
    result = workspace.run("sgang", "train", *flags, "--dry-run")
    (workspace.path / "job.yaml").write_text(result.out)
    return json.loads(workspace.run("sgang", "render", "--json", "job.yaml").out)["job"], result.err


def test_the_tutorials_line_becomes_a_job_and_names_what_it_leaves_out(workspace):
    flags = tutorial_flags("/data/mnist/train", "test")
    job, warnings = translate(workspace, *flags)
    replica = {"replicas": 1, "cpus": 1, "gpus": 0, "memory": "1Gi"}
    assert (job["name"], job["roles"]) == ("test-mnist", {"worker": replica, "ps": replica})
    wanted = {
        "model": "cnn",
        "data": "/data/mnist/train",
        "test_data": str(workspace.path / "test"),
        "epochs": 2,
        "batch": 64,
        "strategy": "ps",
        "ps": {"async": False, "grads_to_wait": 1},
        "evaluate_every": 50,
    }
    assert {key: job["train"][key] for key in wanted} == wanted
    assert " ".join(sorted(re.findall(r"^warning: --(\w+)", warnings, re.M))) == (
        "image_name log_level master_resource_limit master_resource_request "
        "model_zoo num_minibatches_per_task ps_resource_limit volume "
        "worker_resource_limit"
    )

    apart = [word for flag in flags for word in flag.split("=", 1)]
    pasted = [f" {flag}\r" for flag in flags]
    assert translate(workspace, *apart) == translate(workspace, *pasted) == (job, warnings)


@pytest.mark.parametrize(
    ("flags", "strategy", "batch", "replicas", "warning"),
    [
        ("", "allreduce", 128, [2], ""),
        ("--distribution_strategy=ParameterServerStrategy", "allreduce", 128, [2], "is 0"),
        (
            "--distribution_strategy=AllreduceStrategy --num_ps_pods=1",
            "allreduce",
            128,
            [2],
            "_ps_",
        ),
        ("--distribution_strategy=Local", "allreduce", 64, [1], "one worker"),
        ("--num_ps_pods=2 --num_workers=3 --grads_to_wait=3", "ps", 192, [3, 2], ""),
        ("--num_ps_pods=1", "ps", 64, [2, 1], "1 of the 2 workers would be idle"),
        ("--num_ps_pods=1 --use_async --grads_to_wait=2", "ps", 64, [2, 1], "is 1 with"),
        ("--num_ps_pods=1 --use_async False --grads_to_wait=2", "ps", 128, [2, 1], ""),
    ],
)
def test_the_strategy_decides_the_batch(workspace, flags, strategy, batch, replicas, warning):
    job, warnings = translate(workspace, *LEAST, *flags.split())
    assert (job["train"]["strategy"], job["train"]["batch"]) == (strategy, batch)
    assert [role["replicas"] for role in job["roles"].values()] == replicas
    assert warning in warnings if warning else not warnings


def test_resources_options_and_variables_arrive_as_typed(workspace):
    library = workspace.write_program("zoo/m.so", "")
    job, _ = translate(
        workspace,
        *LEAST,
        *("--model_def=m.so", "--model_zoo=zoo", "--model_params=a=1; b = x: #y"),
        "--worker_resource_request=cpu=2500m, memory=2Gi, nvidia.com/gpu=1",
        *("--envs=A=1,2,B=${HOME} 'x',C=null", "--set", "slurm.partition=p"),
    )
    assert job["roles"]["worker"] == {"replicas": 2, "cpus": 3, "gpus": 1, "memory": "2Gi"}
    assert job["train"]["model"] == str(library)
    assert job["train"]["options"] == {"a": "1", "b": "x: #y"}
    assert job["env"] == {"A": "1,2", "B": "$${HOME} 'x'", "C": "null"}
    assert job["slurm"] == {"partition": "p"}


def test_the_image_and_the_volumes_become_the_jobs(workspace):
    volumes = "--volume=host_path=/a,mount_path=/a; claim_name=c, mount_path=/b,sub_path=d"
    job, _ = translate(workspace, *LEAST, "--image_name=repo/name:1", volumes)
    assert job["image"] == {"uri": "docker://repo/name:1", "fallback": "host"}
    assert job["volumes"] == [
        {"mount": "/a", "path": "/a", "read_only": False},
        {"name": "c", "mount": "/b", "sub_path": "d", "read_only": False},
    ]
    (workspace.path / "own").touch()
    job, _ = translate(workspace, *LEAST, "--worker_image=own", "--image_pull_policy=Never")
    assert job["image"]["uri"] == str(workspace.path / "own")
    (workspace.path / "m.so").touch()
    flags = ("--job_name=j", "--model_def=m.so", "--training_data=d", "--image_name=local:1")
    said = workspace.run("sgang", "train", *flags, "--image_pull_policy=Never", status=2).err
    assert "the model's library would run without it" in said


def test_yaml_writes_the_job_and_submits_nothing(workspace):
    workspace.run("sgang", "train", *LEAST, "--yaml=out.yaml")
    printed = workspace.run("sgang", "train", *LEAST, "--dry-run").out
    assert (workspace.path / "out.yaml").read_text() == printed
    assert "no job named" in workspace.run("sgang", "get", "j", status=2).err


def test_a_mistake_is_refused_by_its_flag(workspace):
    for flag, message in (
        ("--model_def=cifar10.cifar10_subclass.CustomModel", "`sgang zoo init`.*: tensorflow"),
        ("--model_def=mnist_functional_api.custom_model", "runs no Keras code.*cnn is the nearest"),
        *(
            (f"--{name}=mine", f"^--{name}: .* runs no Keras code")
            for name in ("loss", "optimizer", "feed", "dataset_fn", "callbacks")
        ),
        ("--model_params=units=3", "^--model_params: it is for a .so"),
        ("--get_model_steps=4", "^--get_model_steps: "),
        ("--output=model", "no model would be written"),
        ("--worker_resource_limit=gpu=1", "ask for the GPU in --worker_resource_request"),
        ("--num_worker=2", "did you mean --num_workers"),
        ("--num_workers=two", "^--num_workers: .* a whole number"),
        ("--num_workers", "^--num_workers needs a value"),
        ("--job_name=", "needs --job_name"),
        ("--job_name=a b", "^--job_name: .* cannot name a job"),
        ("--worker_resource_request=gpu=2", "^--worker_resource_request: .* each GPU"),
        ("--worker_resource_request=cpus=2", 'did you mean "cpu"'),
        ("--volume=host_path=/a", "^--volume: .* needs mount_path"),
        ("--volume=host_path=/a,mount_path=b", "^--volume: .* an absolute path"),
        ("--checkpoint_dir_for_init=old", "in --checkpoint_dir;"),
    ):
        assert re.search(message, workspace.run("sgang", "train", *LEAST, flag, status=2).err)


def test_any_flags_give_a_job_file_or_a_refusal(workspace):
    chance = random.Random(1)
    accepted = 0
    for _ in range(100):
        flags = [*tutorial_flags("a", "b"), "--envs=A=b,c", "--use_async=t", "--checkpoint_steps=5"]
        for index in chance.sample(range(len(flags)), 2):
            at = chance.randint(flags[index].index("="), len(flags[index]))
            flags[index] = flags[index][:at] + chance.choice("=,;0 $:'\"\n#é") + flags[index][at:]
        result = workspace.run("sgang", "train", *flags, "--dry-run", status=None)
        assert result.status in (0, 2), flags
        if result.status == 0:
            accepted += 1
            workspace.run("sgang", "validate", "/dev/stdin", stdin=result.out)
    assert accepted > 10
