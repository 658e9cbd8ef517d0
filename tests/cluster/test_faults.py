"""A short sample of `./dev bench faults`."""

from harness.faults import committed_samples, run_faults, run_overlapping


def test_kills_inside_collectives_updates_joins_and_recoveries(tmp_path):
    assert run_faults(1, 14, tmp_path)["first rung"] == 14


def test_faults_from_outside(tmp_path):
    tally = run_faults(2, ["resize", "kill", "preemption", "node loss"], tmp_path)
    assert tally["first rung"] >= 2


def test_faults_that_overlap(tmp_path):
    assert run_overlapping(3, 2, tmp_path)["overlapping"] == 6


def test_a_survivor_that_is_a_step_behind_catches_up(cluster):
    # Rank 1 dies before the last round of a step's allgather, which only rank 2 then lacks.
    job = cluster.write_train_job(
        worker={"nodes": 4},
        train={"reproducible": True, "hidden": 4, "steps": 400, "evaluate_every": 400},
        env={"SGANG_FAULTS": ",".join(f"{m}:round.gathering:{60 + m}" for m in (2, *range(5, 14)))},
    )
    assert "caught up from step" in cluster.run("sgang", "submit", "--wait", job).out
    assert cluster.export() == cluster.undisturbed(job, 400)


def test_every_sample_is_used_once_an_epoch_through_deaths(cluster):
    faults = "1:step.updating:50,2:round.posted:300,4:round.gathering:40,5:step.reduced:9"
    job = cluster.write_train_job(
        worker={"replicas": {"min": 1, "max": 3}, "per_node": 1},
        train={"steps": None, "epochs": 60, "batch": 33, "hidden": 8},
        env={"SGANG_FAULTS": faults, "SGANG_LOG_SAMPLES": "1"},
    )
    log = cluster.run("sgang", "submit", "--wait", job).out
    assert log.count("injected fault") >= 2
    epochs = committed_samples(log)
    assert [sorted(epochs[epoch]) for epoch in range(60)] == [list(range(500))] * 60
