"""Checkpoints through nfs-ganesha. Mounts a and b stand for two nodes, each with its own cache."""

import functools
import itertools
import os
import signal

import pytest
from nfs_site import Site, unavailable

from harness.workspace import Workspace

MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe")
KILLED = -signal.SIGKILL
NO_SPACE = "No space left on device"


def write_job(workspace):
    """It saves at each even step. With one kept, removing a checkpoint too early leaves none."""
    return workspace.write_train_job(
        train={"hidden": [], "optimizer": {"type": "adam"}, "reproducible": True},
        checkpoint={"every": 2, "keep": 1},
    )


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The export after so many steps on a local disk."""

    @functools.cache
    def export(steps):
        workspace = Workspace(tmp_path_factory.mktemp("undisturbed"))
        return workspace.undisturbed(write_job(workspace), steps)

    return export


@pytest.fixture
def site(tmp_path):
    if reason := unavailable():
        pytest.skip(reason)
    with Site(tmp_path) as made:
        write_job(made)
        yield made


def engine(job, steps, *settings):
    """The command that trains up to that step, with its checkpoints in JOB.ckpt."""
    settings = (f"checkpoint.dir={job}.ckpt", f"train.steps={steps}", *settings)
    return ("sgang", "engine", "job.yaml", *(f"--set={setting}" for setting in settings))


def faults(*entries):
    """An option that gives them to the engine, and not to the command that starts it."""
    return "--set=env.SGANG_FAULTS=" + ",".join(f"0:{entry}" for entry in entries)


def frozen_writer(site, command, *points):
    """Starts the command, and waits until it freezes at the first of these POINT:COUNT."""
    writer = site.start(*command, faults(*(f"{point}:stop" for point in points)))
    writer.wait_frozen()
    return writer


def on_server(site, name="job"):
    """The checkpoint directory on the server's own disk, past every cache."""
    return site.reach(f"disk/export/{name}.ckpt")


def steps_in(paths):
    return sorted(int(path.name.removeprefix("step-").partition(".")[0]) for path in paths)


def intact_steps(site, job):
    """The steps that JOB's mount lists, having checked that they are whole and are all there is."""
    manifests = on_server(site, job.partition("/")[2]).glob("step-*/manifest.json")
    steps = site.saved_steps(job)
    assert steps == steps_in(manifest.parent for manifest in manifests)
    verified = site.run("sgang", "checkpoint", "verify", f"{job}.ckpt", status=0 if steps else 1)
    assert verified.out.count(": ok\n") == len(steps)
    assert steps or "there is no checkpoint" in verified.err
    return steps


def check_resumes(site, undisturbed, job, start, end):
    """JOB goes on from `start`, ends as if nothing had happened, and leaves no debris."""
    log = site.run(*engine(job, end)).err
    assert f"from step {start} to {end}" in log
    assert "warning" not in log
    assert site.export(job) == undisturbed(end)
    assert steps_in(on_server(site, job.partition("/")[2]).glob("step-*")) == [end]


# The other tests prove little unless the mounts behave as these three say.


def test_a_mount_believes_its_cache_until_a_file_or_directory_is_opened(site):
    a, b = site.reach("a"), site.reach("b")
    (a / "grows").write_text("1")
    (a / "goes").touch()
    assert (b / "grows").read_text() == "1"
    assert (b / "grows").stat().st_size == 1
    assert (b / "goes").stat().st_size == 0
    assert not (b / "comes").exists()

    (a / "grows").write_text("22")
    (a / "goes").rename(a / "comes")
    assert (b / "grows").stat().st_size == 1
    assert (b / "goes").exists()
    assert not (b / "comes").exists()

    assert (b / "grows").read_text() == "22"
    assert sorted(os.listdir(b)) == ["comes", "grows"]
    assert (b / "comes").exists()
    assert not (b / "goes").exists()


def test_a_mount_reports_a_failed_write_late(site):
    site.fill_disk()
    with site.reach("a/file").open("wb", buffering=0) as file:
        assert file.write(b"lost") == 4
        with pytest.raises(OSError, match=NO_SPACE):
            os.fsync(file)


def test_the_lossy_mount_reports_that_a_rename_failed_after_doing_it(site):
    site.reach("lossy/old").touch()
    with pytest.raises(FileNotFoundError):
        site.reach("lossy/old").rename(site.reach("lossy/new"))
    assert os.listdir(site.reach("disk/export")) == ["new"]


def test_a_job_moves_back_and_forth_between_nodes(site, undisturbed):
    site.run(*engine("a/job", 4))
    for mount, start in (("b", 4), ("a", 8), ("b", 12)):
        assert intact_steps(site, f"{mount}/job") == [start]
        check_resumes(site, undisturbed, f"{mount}/job", start, start + 4)


def test_a_reader_sees_a_commit_whose_files_it_has_seen_missing(site, undisturbed):
    writer = frozen_writer(site, engine("a/job", 2), "file.written:2")
    (unfinished,) = site.reach("b/job.ckpt").glob("step-*")
    files = [unfinished / "manifest.json", unfinished / "shard-00000.safetensors"]
    assert intact_steps(site, "b/job") == []
    assert not any(map(os.path.exists, files))

    writer.thaw()
    writer.finish()
    assert not any(map(os.path.exists, files))
    assert intact_steps(site, "b/job") == [2]
    check_resumes(site, undisturbed, "b/job", 2, 4)


@pytest.fixture
def hidden_from_b(site):
    """A checkpoint of step 2, in a directory that b remembers as missing."""
    assert not site.reach("b/job.ckpt").exists()
    site.run(*engine("a/job", 2))
    assert not site.reach("b/job.ckpt").exists()


@pytest.mark.usefixtures("hidden_from_b")
def test_a_node_that_saw_no_directory_resumes(site, undisturbed):
    check_resumes(site, undisturbed, "b/job", 2, 4)


@pytest.mark.usefixtures("hidden_from_b")
def test_a_node_that_saw_no_directory_lists_it(site):
    assert intact_steps(site, "b/job") == [2]


@pytest.mark.usefixtures("hidden_from_b")
def test_a_node_that_saw_no_directory_starts_afresh_when_told_to(site):
    assert "from step 0 to 4" in site.run(*engine("b/job", 4), "--fresh").err
    assert steps_in(on_server(site).glob("replaced-*/step-*")) == [2]


def test_a_node_starts_again_after_another_has_removed_the_directory(site, undisturbed):
    site.run(*engine("b/job", 2))
    assert site.reach("b/job.ckpt").exists()
    site.run("rm", "-r", "a/job.ckpt")
    assert site.reach("b/job.ckpt").exists()
    check_resumes(site, undisturbed, "b/job", 0, 4)


def test_two_ranks_write_their_shards_through_different_mounts(site, undisturbed):
    def train(first, second, steps):
        ranks = ("-np", 1, *engine(first, steps), ":", "-np", 1, *engine(second, steps))
        log = site.run(*MPIRUN, *ranks).err
        assert "warning: " not in log
        return log

    assert "on 2 ranks from step 0 to 6" in train("a/job", "b/job", 6)
    assert "on 2 ranks from step 6 to 12" in train("b/job", "a/job", 12)
    assert len(list(on_server(site).glob("step-*/shard-*"))) == 2
    assert intact_steps(site, "a/job") == intact_steps(site, "b/job") == [12]
    check_resumes(site, undisturbed, "a/job", 12, 14)


def test_a_writer_that_thaws_after_another_node_took_over_changes_nothing(site, undisturbed):
    site.run(*engine("a/job", 2))
    stale = frozen_writer(site, engine("a/job", 20), "checkpoint.committing:1")
    check_resumes(site, undisturbed, "b/job", 2, 8)

    stale.thaw()
    assert "has taken over the checkpoint directory" in stale.finish(status=2)
    assert intact_steps(site, "a/job") == intact_steps(site, "b/job") == [8]
    check_resumes(site, undisturbed, "a/job", 8, 10)


def test_renames_that_succeed_but_report_failure_lose_nothing(site, undisturbed):
    check_resumes(site, undisturbed, "lossy/job", 0, 6)
    assert intact_steps(site, "b/job") == [6]


def tear(content):
    return content[: len(content) // 2]


def flip_a_bit(content):
    return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]


@pytest.mark.parametrize("damage", [tear, flip_a_bit])
@pytest.mark.parametrize("file", ["manifest.json", "shard-00000.safetensors"])
def test_a_node_falls_back_past_a_checkpoint_damaged_since_it_read_it(
    site, undisturbed, file, damage
):
    site.run(*engine("a/job", 6, "checkpoint.keep=2"))
    assert intact_steps(site, "b/job") == [4, 6]
    newest = max(site.reach("a/job.ckpt").glob("step-*"))
    (newest / file).write_bytes(damage((newest / file).read_bytes()))

    verified = site.run("sgang", "checkpoint", "verify", "b/job.ckpt", status=1)
    assert f"{newest.name}: damaged" in verified.out
    log = site.run(*engine("b/job", 8)).err
    assert (
        f"warning: passing over the damaged checkpoint {site.path}/b/job.ckpt/{newest.name}" in log
    )
    assert "from step 4 to 8" in log
    assert site.export("b/job") == undisturbed(8)


def restart_server_under(site, writer):
    """Thaws the writer while the server is dead, and starts the server once it is missed."""
    logged = len(site.mounts["a"].output())
    writer.thaw()
    site.mounts["a"].wait_for_text("server not responding", since=logged)
    site.start_server()


# A run of two steps writes three files: its claim, a shard and a manifest.
@pytest.mark.parametrize(
    "point",
    [
        "checkpoint.claiming:1",
        *(f"{point}:{file}" for file in (1, 2, 3) for point in ("file.synced", "file.renamed")),
        "checkpoint.committing:1",
        "checkpoint.removing:1",
    ],
)
def test_a_server_restart_between_the_stages_of_a_commit_goes_unnoticed(site, undisturbed, point):
    site.run(*engine("b/job", 2))
    writer = frozen_writer(site, engine("a/job", 4), point)
    site.kill_server()
    restart_server_under(site, writer)

    assert "warning" not in writer.finish()
    assert intact_steps(site, "b/job") == [4]
    check_resumes(site, undisturbed, "b/job", 4, 6)


# The claim is one write. The shard is two for its header, and one for each of six tensors.
@pytest.mark.parametrize(
    "writes", [1, 5, 9, 10], ids=["claim", "half-a-shard", "whole-shard", "manifest"]
)
def test_a_server_crash_that_loses_unsynced_writes_goes_unnoticed(site, undisturbed, writes):
    site.run(*engine("b/job", 2))
    writer = frozen_writer(site, engine("a/job", 4), f"file.written:{writes}")
    site.kill_server()
    # Killing the server spares its machine's page cache, which a power cut would not.
    (unsynced,) = on_server(site).glob("*/.tmp-*")
    assert unsynced.stat().st_size > 0
    os.truncate(unsynced, 0)
    restart_server_under(site, writer)

    assert "warning" not in writer.finish()
    assert intact_steps(site, "b/job") == [4]
    check_resumes(site, undisturbed, "b/job", 4, 6)


def test_training_goes_on_while_a_checkpoint_waits_for_the_server(site, undisturbed):
    command = engine("a/job", 8, "checkpoint.every=4", "train.evaluate_every=1")
    writer = frozen_writer(site, command, "step.reduced:1")
    site.kill_server()
    writer.thaw()
    site.mounts["a"].wait_for_text("server not responding")
    writer.wait_for_text("step 8: test loss")
    assert not list(on_server(site).glob("step-*"))

    site.start_server()
    assert "warning" not in writer.finish()
    assert intact_steps(site, "b/job") == [8]
    assert site.export("b/job") == undisturbed(8)


def kill_at_each_pass(site, undisturbed, point, start, end):
    """Kills a writer on a at each pass of the point in turn, until one gets through.

    After each death b resumes. Returns the steps that each death left.
    """
    if start:
        site.run(*engine("earlier", start))
    outcomes = []
    for count in itertools.count(1):
        name = f"job{count}"
        if start:
            # Through b, so that it holds the names of files that a goes on to remove.
            site.run("cp", "-r", "earlier.ckpt", f"b/{name}.ckpt")
        run = site.run(*engine(f"a/{name}", end), faults(f"{point}:{count}"), status=None)
        if run.status == 0:
            return outcomes
        assert run.status == KILLED, run.err
        assert f"injected fault at {point}" in run.err

        steps = intact_steps(site, f"b/{name}")
        newest = max(steps, default=0)
        assert newest >= start, f"{point}:{count} lost the earlier checkpoint"
        check_resumes(site, undisturbed, f"b/{name}", newest, end + 2)
        outcomes.append(steps)


# A run from step 2 to 6 makes a claim and two commits, and prunes after each. The shard of step 6
# is written while step 4 is committed, so only the first and last passes have just one outcome.
@pytest.mark.parametrize(
    ("point", "passes", "first", "last"),
    [
        ("checkpoint.claiming", 1, [2], [2]),
        ("file.written", 19, [2], [4]),
        ("file.synced", 5, [2], [4]),
        ("file.renamed", 5, [2], [4, 6]),
        ("checkpoint.committing", 2, [2], [4]),
        ("checkpoint.removing", 2, [4], [6]),
    ],
)
def test_a_writer_killed_at_any_stage_loses_no_checkpoint(
    site, undisturbed, point, passes, first, last
):
    outcomes = kill_at_each_pass(site, undisturbed, point, start=2, end=6)
    assert (len(outcomes), outcomes[0], outcomes[-1]) == (passes, first, last)


@pytest.mark.parametrize(
    ("point", "outcomes"),
    [
        ("checkpoint.claiming", [[]]),
        ("file.written", [[]] * 10),
        ("file.synced", [[], [], []]),
        ("file.renamed", [[], [], [2]]),
        ("checkpoint.committing", [[]]),
    ],
)
def test_a_writer_killed_in_its_first_commit_leaves_all_of_it_or_nothing(
    site, undisturbed, point, outcomes
):
    assert kill_at_each_pass(site, undisturbed, point, start=0, end=2) == outcomes


@pytest.mark.parametrize(
    ("point", "file"),
    [
        ("step.reduced:1", "shard-00000.safetensors"),
        ("file.written:4", "shard-00000.safetensors"),
        ("checkpoint.committing:1", "manifest.json"),
    ],
)
def test_a_disk_that_fills_at_the_last_checkpoint_fails_the_run_and_keeps_the_one_before(
    site, undisturbed, point, file
):
    site.run(*engine("b/job", 2))
    writer = frozen_writer(site, engine("a/job", 4), point)
    site.fill_disk()
    writer.thaw()

    log = writer.finish(status=1)
    assert "warning: the checkpoint of step 4 was not saved" in log
    assert f"{file}: {NO_SPACE}" in log
    assert intact_steps(site, "b/job") == [2]
    assert steps_in(on_server(site).glob("step-*")) == [2]
    site.free_disk()
    check_resumes(site, undisturbed, "b/job", 2, 6)


def test_training_outlasts_a_disk_that_is_full_for_a_while(site, undisturbed):
    site.run(*engine("b/job", 2))
    # A checkpoint is settled before the next one starts, so by step 9 those of 4 and 6 have failed.
    writer = frozen_writer(site, engine("a/job", 12), "step.reduced:1", "step.reduced:7")
    site.fill_disk()
    writer.thaw()
    writer.wait_frozen()
    for step in (4, 6):
        assert f"warning: the checkpoint of step {step} was not saved" in writer.output()
    assert intact_steps(site, "b/job") == [2]

    site.free_disk()
    writer.thaw()
    writer.finish()
    assert intact_steps(site, "b/job") == [12]
    assert site.export("b/job") == undisturbed(12)


def test_a_run_that_starts_on_a_full_disk_says_so_and_loses_nothing(site, undisturbed):
    site.run(*engine("b/job", 2))
    site.fill_disk()
    assert NO_SPACE in site.run(*engine("a/job", 4), status=1).err
    assert intact_steps(site, "b/job") == [2]
    site.free_disk()
    check_resumes(site, undisturbed, "b/job", 2, 4)
