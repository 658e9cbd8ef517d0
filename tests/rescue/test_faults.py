"""A loop under sgang.keep ends with the bytes of a run that has had no fault, and no sgang job."""

import numpy as np
from safetensors.numpy import load_file

from harness.trials import Trial, draw_faults


def assert_exported(cluster, trial):
    cluster.run("sgang", "checkpoint", "verify", "job.ckpt")
    cluster.run("sgang", "checkpoint", "export", "job.ckpt", "out.safetensors")
    exported, expected = (
        load_file(cluster.path / "out.safetensors"),
        np.load(trial.folder / "weights.npz"),
    )
    assert sorted(exported) == sorted(expected)
    for name in exported:
        assert np.array_equal(exported[name], expected[name]), name


def test_ddp_loses_no_step_to_kills_a_lost_node_and_a_preemption(cluster, python):
    faults = draw_faults(seed=1, count=10, gap=4, costly=1)
    trial = Trial(cluster, python, "loop.py", style="ddp", steps=60, workers=2, by_epochs=True)
    outcome = trial.run(faults)
    assert trial.struck() == len(faults)
    assert outcome.most_repeated_with_a_survivor() == 0
    job = outcome.job
    assert job["rescues"] >= 6
    assert job["step"] == 60
    assert 0 < job["metrics"]["loss"] < 2
    assert job["metrics"]["samples_per_second"] > 0
    assert "rescue" in cluster.run("sgang", "get", "job").out
    assert "standby is ready" in cluster.logs()
    assert_exported(cluster, trial)


def test_three_ranks_add_their_gradients_in_the_same_order(cluster, python):
    trial = Trial(cluster, python, "loop.py", 3, style="ddp", steps=12, width=600, accumulate=2)
    trial.run([(5, "updated", [2], "kill"), (8, "backward", [0, 1], "kill")])
    assert trial.struck() == 2

    # Two ranks need no record of that order, and go on from the same checkpoint.
    fewer = Trial(cluster, python, "loop.py", style="ddp", steps=14, width=600, accumulate=2)
    fewer.submit()
    assert [step for _, _, step in fewer.finish().events[-3:]] == [12, 13, 14], cluster.logs()
    assert "going on from the checkpoint of step 12" in cluster.logs()


def test_a_killed_agent_loses_no_step(cluster, python):
    trial = Trial(cluster, python, "loop.py", style="manual", steps=12)
    assert trial.run([(6, "evaluating", [0], "agent")]).repeated == [0]


def test_ranks_that_differ_get_their_own_state(cluster, python):
    trial = Trial(cluster, python, "loop.py", style="local", steps=30)
    assert trial.run([(24, "updated", [1], "kill")]).repeated[0] <= 10
    assert "the ranks' weights or optimizers differ" in cluster.logs()


def test_one_rank_goes_on_from_its_last_copy(cluster, python):
    trial = Trial(cluster, python, "loop.py", 1, style="ddp", steps=30)
    assert trial.run([(24, "forward", [0], "kill")]).repeated == [4]


def test_the_real_torchrun_with_two_workers_under_one_agent(cluster, python):
    trial = Trial(cluster, python, "loop.py", style="ddp", steps=20)
    torchrun = f"{python} -m torch.distributed.run -r2 -t2 --nproc_per_node 2"
    line = f"echo before; {torchrun} loop.py; echo after"
    roles = {"worker": {"nodes": 1, "per_node": 2}}
    outcome = trial.run(
        [(9, "backward", [1], "kill")], command=line, roles=roles, launch="per-node"
    )
    assert outcome.repeated == [0]


def test_fsdp2_loses_at_most_ten_steps_and_none_to_a_preemption(cluster, new_python):
    faults = [
        (13, "backward", [1], "kill"),
        (0, "start", [0], "kill"),
        (20, "loaded", [0, 1], "kill"),
        (27, "updated", [1], "node"),
        (35, "forward", [0], "preempt"),
    ]
    trial = Trial(cluster, new_python, "loop.py", style="fsdp2", steps=45)
    outcome = trial.run(faults)
    assert trial.struck() == len(faults)
    assert max(outcome.repeated) <= 10
    assert outcome.repeated[-1] == 0
    assert_exported(cluster, trial)

    # With no step left to take, three ranks end with the weights that two have saved.
    before = dict(np.load(trial.folder / "weights.npz"))
    wider = Trial(cluster, new_python, "loop.py", 3, style="fsdp2", steps=45)
    wider.submit()
    assert wider.finish().job["state"] == "Succeeded", cluster.logs()
    after = np.load(trial.folder / "weights.npz")
    assert all(np.array_equal(before[name], after[name]) for name in before)
    wider.options["steps"] = 50
    wider.submit()
    assert [step for _, _, step in wider.finish().events[-5:]] == [46, 47, 48, 49, 50]
    assert "the weights will differ" in cluster.logs()
