"""A job's text on a node: pipes, variables, long scripts and odd folders, side by side."""

from harness.manifests import job, pods, variables, write

NEVER = {"restart": {"policy": "never"}}


def test_what_runs_is_what_was_written(cluster):
    crash = cluster.write_program("crash", "#!/bin/sh\nexit 3\n")
    folder = cluster.path / "runs-${RUN} 100%j"
    folder.mkdir()
    (folder / "job.yaml").write_text("{name: odd, slurm: {output: out}, command: [echo, here]}")
    address = variables(IP={"fieldRef": {"fieldPath": "status.podIP"}})
    line = 'echo "$0" "$IP" "$1" >text; test "$IP" = "$MASTER_ADDR"'
    master = pods(command=["sh", "-c", line, "$HOME/*", "pod-master-0:1"], env=address)
    files = [
        cluster.write_job("piped", command=f"{crash} | tee log; touch went-on", **NEVER),
        cluster.write_job("listed", command=["sh", "-c", f"{crash} | cat"], **NEVER),
        cluster.write_job("hooked", setup=f"{crash} | cat", command="true", **NEVER),
        cluster.write_job("bare", setup="yes | head -n 1", command=["mkdir", "$OUT/run"]),
        cluster.write_job("long", command="# a\n" * 40_000 + "touch long"),
        folder / "job.yaml",
        write(cluster, job("PyTorchJob", {"Master": master}, name="pod")),
    ]
    cluster.run("sgang", "submit", *files, env={"OUT": str(cluster.path)})
    for names, state in (("piped listed hooked", "Failed"), ("bare long odd pod", "Succeeded")):
        for name in names.split():
            ended = cluster.wait_until(lambda one: one["state"] in ("Failed", "Succeeded"), name)
            assert ended["state"] == state, cluster.logs(name)
    assert all((cluster.path / name).exists() for name in ("went-on", "run", "long"))
    assert "here" in (folder / "out").read_text()
    text, ip, master_address = (cluster.path / "text").read_text().split()
    assert (text, master_address) == ("$HOME/*", f"{ip}:1")


def test_sruns_paths_expand_after_setup(cluster):
    # From 25.11 srun turns %% into %, and the node then reads that as a pattern.
    run = "7%t" if cluster.release() < "25.11" else "7"

    def submit(output, status=0):
        job = cluster.write_job(
            command="echo hello",
            setup=f"export RUN={run}",
            srun={"output": output},
            restart={"max": 0},
        )
        return cluster.run("sgang", "submit", "--wait", job, status=status).err

    submit("logs/${RUN}/rank-%t.txt")
    assert "hello" in (cluster.path / f"logs/{run}/rank-0.txt").read_text()
    assert "srun.output: UNSET is not set" in submit("${UNSET}/out", status=2)
    assert "cannot open srun.output" in submit("/proc/%t.txt", status=1)
