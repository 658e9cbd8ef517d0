"""Faults that come together, on the real Slurm. tests/simulation has many more, on a model."""

from harness.workspace import wait_for

URGENT = ("sbatch", "--partition=urgent", "--nodes=4", "--exclusive", "--wrap", "true")


def story(cluster):
    return "\n".join(event["text"] for event in cluster.get()["events"])


def test_a_supervisor_that_takes_over_leaves_a_saving_program_its_grace(cluster):
    command = """trap 'touch warned' TERM; touch listening
        until [ -e go ]; do sleep 0.1; done; touch saved"""
    job = cluster.write_job(command=command, restart={"silence": "2s"})
    cluster.run("sgang", "submit", job)
    wait_for((cluster.path / "listening").exists, "the program")
    cluster.start("sgang suspend job", "suspend")
    wait_for((cluster.path / "warned").exists, "the warning")
    cluster.kill(cluster.supervisor())
    wait_for(lambda: "has taken over" in story(cluster), "the next supervisor")
    age = ("ps", "-o", "etimes=", "-p", cluster.supervisor())
    wait_for(lambda: int(cluster.run(*age).out) > 4, "more than restart.silence")
    (cluster.path / "go").touch()
    assert cluster.finish("suspend").status == 0
    assert (cluster.path / "saved").exists()


def test_a_preemption_between_two_launches_is_no_failure(cluster):
    cluster.run("scontrol", "update", "PartitionName=main", "GraceTime=1")
    command = 'echo x >>starts; [ "$(wc -l <starts)" -gt 3 ]'
    cluster.run("sgang", "submit", cluster.write_job(command=command, restart={"max": 3}))
    # It stands still in its back-off, when there is no task for Slurm to signal.
    wait_for(lambda: "restarting every rank in 2 s" in story(cluster), "the last back-off")
    wait_for(lambda: cluster.run("pgrep", "srun", status=None).status == 1, "the step to end")
    cluster.freeze_supervisor("job")
    # When the grace time has run out, Slurm's SIGCONT and SIGTERM wake it.
    cluster.run(*URGENT)
    assert cluster.ended()["state"] == "Succeeded"
    assert "requeued: " in story(cluster)


def test_a_job_that_has_ended_does_not_run_again_when_slurm_requeues_it(cluster):
    cluster.run("sgang", "submit", "--wait", cluster.write_job(command="echo x >>starts"))
    state = ("squeue", "--noheader", "--states=all", "--jobs=1", "--Format=State,RestartCnt")
    wait_for(lambda: cluster.run(*state).out.split() == ["COMPLETED", "0"], "its end")
    cluster.run("scontrol", "requeue", 1)
    wait_for(lambda: cluster.run(*state).out.split() == ["COMPLETED", "1"], "its second end")
    assert (cluster.path / "starts").read_text() == "x\n"
    assert cluster.get()["state"] == "Succeeded"


def test_the_rank_that_fails_first_is_blamed_though_it_exits_last(cluster):
    command = """if [ "$SGANG_RANK" = 1 ]; then
          echo $$ >pid.tmp; mv pid.tmp pid; echo "Connection closed by peer"; exit 1
        fi
        echo "the real cause"
        until [ -e pid ] && ! kill -0 "$(cat pid)" 2>/dev/null; do sleep 0.1; done
        sleep 0.5; exit 3"""
    job = cluster.write_job(roles={"worker": {"replicas": 2}}, command=command, restart={"max": 0})
    said = cluster.run("sgang", "submit", "--wait", job, status=3).err
    assert said == "job failed: worker-0 on n1 exited with status 3\n  the real cause\n"


def test_a_command_whose_checkpoints_have_vanished_does_not_start_again_from_nothing(cluster):
    command = 'echo x >>starts; touch "$SGANG_CHECKPOINT_DIR/state"; sleep 600'
    cluster.run("sgang", "submit", cluster.write_job(command=command, checkpoint={"dir": "saved"}))
    wait_for((cluster.path / "saved/state").exists, "the checkpoint")
    cluster.run("sgang", "suspend", "job")
    (cluster.path / "saved/state").unlink()
    cluster.run("sgang", "resume", "job")
    job = cluster.ended()
    assert job["state"] == "Failed"
    assert f"{cluster.path}/saved" in job["reason"]
    assert (cluster.path / "starts").read_text() == "x\n"
