"""Data that exceeds memory, and the cache that many ranks fill."""

import ctypes
import gzip
import mmap
import os
import signal
import struct
import subprocess

import numpy as np
import pytest
from data.data_dump import command, load, refusal, run
from nfs.nfs_site import Site, unavailable

from harness.workspace import wait_for, write_idx

LIMIT = 100 << 20
# Of the address space, so that mapping the file would fail too. The libraries take half.
LIMITED = ("prlimit", f"--as={LIMIT}")
SAMPLES, SIDE = 28_000, 64
MARKED = [SAMPLES - 1, 0, 12_345]
IDS = ",".join(map(str, MARKED))
TABLE = "a,b,label\n1,2,3\n4,5,6\n"


def write_large(directory, form):
    """Black images, but for the marked ones, which it returns with their labels."""
    directory.mkdir()
    shape = (SAMPLES, SIDE, SIDE)
    labels = (np.arange(SAMPLES) % 7).astype(np.uint8)
    if form == "npy":
        np.save(directory / "y.npy", labels)
        images = np.lib.format.open_memmap(directory / "x.npy", "w+", np.uint8, shape)
    else:
        write_idx(directory / "train-labels-idx1-ubyte", labels)
        path = directory / "train-images-idx3-ubyte"
        path.write_bytes(struct.pack(">4I", 0x803, *shape))
        images = np.memmap(path, np.uint8, "r+", 16, shape)
    images[MARKED] = np.random.default_rng(1).integers(0, 256, (3, SIDE, SIDE))
    images.flush()
    if form == "idx.gz":
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    return np.random.default_rng(1).integers(0, 256, (3, SIDE, SIDE)).ravel() / 255, labels[MARKED]


def faults(point):
    return ("env", f"SGANG_FAULTS=0:{point}")


@pytest.mark.parametrize("form", ["npy", "idx", "idx.gz"])
def test_images_that_exceed_memory_are_read_right_and_surveyed_once(tmp_path, form):
    assert SAMPLES * SIDE * SIDE > LIMIT
    inputs, labels = write_large(tmp_path / "data", form)
    options = {"cache": tmp_path / "cache", "ids": IDS}
    data = load(tmp_path / "data", before=LIMITED, **options).train
    np.testing.assert_allclose(data.inputs, inputs, rtol=1e-6)
    np.testing.assert_array_equal(data.labels, labels)
    again = load(tmp_path / "data", before=faults("data.written:1"), **options).train
    assert again.fingerprint == data.fingerprint
    assert "but train.classes is 6" in refusal(tmp_path / "data", classes=6, **options)


def test_a_table_that_exceeds_memory_is_read_right(tmp_path):
    with (tmp_path / "rows.csv").open("w") as file:
        file.writelines(f"{row},{'0,' * 998}{-row},{row % 7}\n" for row in range(SAMPLES))
    data = load(tmp_path, before=LIMITED, cache=tmp_path / "cache", ids=IDS, ignore="").train
    assert data.size * data.shape[1] * 4 > LIMIT
    assert data.inputs.reshape(3, -1)[:, [0, -1]].tolist() == [[row, -row] for row in MARKED]
    assert data.labels.tolist() == [row % 7 for row in MARKED]


def test_text_that_exceeds_memory_is_read_right(tmp_path):
    with (tmp_path / "one-line.txt").open("w") as file:
        file.writelines(["a" + " " * 1023] * (LIMIT // 1000) + ["b"])
    last = LIMIT // 1000 // 126
    data = load(tmp_path, model="bert", before=LIMITED, cache=tmp_path / "cache", ids=last)
    tokens = [data.vocabulary[token] for token in data.train.labels[0] if token >= 0]
    assert tokens == ["[CLS]", *["a"] * (LIMIT // 1000 % 126), "b", "[SEP]"]


def test_a_check_of_a_huge_file_reads_its_start_and_writes_nothing(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (1 << 26, 1024))
    np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.int64, (1 << 26,))
    assert run(tmp_path, check=1, before=(*LIMITED, "--cpu=5")) == "large\n"
    assert sorted(os.listdir(tmp_path)) == ["x.npy", "y.npy"]
    (tmp_path / "x.npy").unlink()


def test_samples_that_are_asked_for_ahead_come_from_the_disk(tmp_path):
    write_large(tmp_path / "data", "npy")
    images = np.load(tmp_path / "data/x.npy", mmap_mode="r")
    page = images[MARKED[2]].ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE

    def resident():
        state = ctypes.c_ubyte()
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(page), 1, ctypes.byref(state)) == 0
        return state.value & 1

    arguments = command(tmp_path / "data", cache=tmp_path / "cache", ahead=IDS)
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        assert rank.stdout.readline() == b"loaded\n"
        with (tmp_path / "data/x.npy").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if resident():
            pytest.skip("this file system keeps its files in memory")
        os.write(rank.stdin.fileno(), b"\n")
        wait_for(resident, "the sample to be read")


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.csv").write_text(TABLE)
    return tmp_path / "rows.csv"


def entries(cache):
    return [path for path in cache.iterdir() if path.suffix != ".lock"]


@pytest.mark.parametrize("point", ["data.written:1", "data.written:2", "data.synced:1"])
def test_ranks_that_wait_take_over_from_one_that_dies(tmp_path, rows, point):
    cache = tmp_path / "cache"
    with subprocess.Popen([*faults(f"{point}:stop"), *command(rows, cache=cache)]) as first:
        try:
            assert os.WIFSTOPPED(os.waitpid(first.pid, os.WUNTRACED)[1])
            ranks = [
                subprocess.Popen(command(rows, cache=cache), stdout=subprocess.PIPE, text=True)
                for _ in range(8)
            ]
        finally:
            first.kill()
    assert {rank.communicate()[0] for rank in ranks} == {run(rows)}
    assert len(entries(cache)) == 1


def test_a_rank_that_thaws_takes_what_another_made_without_the_lock(tmp_path, rows):
    cache = tmp_path / "cache"
    arguments = [*faults("data.synced:1:stop"), *command(rows, cache=cache)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as first:
        try:
            assert os.WIFSTOPPED(os.waitpid(first.pid, os.WUNTRACED)[1])
            next(cache.glob("*.lock")).unlink()
            expected = run(rows, cache=cache)
            inode = entries(cache)[0].stat().st_ino
        finally:
            first.send_signal(signal.SIGCONT)
        assert first.communicate()[0] == expected
    assert [entry.stat().st_ino for entry in entries(cache)] == [inode]


def test_two_nodes_fill_one_cache_on_nfs(tmp_path, rows):
    if reason := unavailable():
        pytest.skip(reason)
    expected = run(rows)
    with Site(tmp_path) as site:
        frozen = site.start(*faults("data.written:1:stop"), *command(rows, cache="a/cache"))
        frozen.wait_frozen()
        # These mounts keep their locks to themselves, as NFS does with `nolock`.
        ranks = [site.start(*command(rows, cache="b/cache")) for _ in range(3)]
        assert [rank.finish() for rank in ranks] == [expected] * 3
        frozen.thaw()
        assert frozen.finish().endswith(expected)
        assert len(entries(site.reach("disk/export/cache"))) == 1


def test_a_damaged_entry_is_made_again(tmp_path, rows):
    cache = tmp_path / "cache"
    expected = run(rows, cache=cache)
    [entry] = entries(cache)
    whole = entry.read_bytes()
    for at in range(0, len(whole), 5):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            entry.write_bytes(damaged)
            assert run(rows, cache=cache) == expected
            assert entry.read_bytes() == whole


def test_a_changed_source_or_setting_is_noticed(tmp_path, rows):
    cache = tmp_path / "cache"
    assert load(rows, cache=cache).train.labels.tolist() == [3, 6]
    assert load(rows, cache=cache, label="a").train.labels.tolist() == [1, 4]
    before = rows.stat()
    rows.write_text(TABLE.replace("6", "7"))
    os.utime(rows, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(rows, cache=cache).train.labels.tolist() == [3, 7]
