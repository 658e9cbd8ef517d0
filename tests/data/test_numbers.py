"""NumPy, CSV and IDX files, and how they are found."""

import gzip
import pickle

import numpy as np
import pytest
from data.data_dump import load, refusal, run

from harness.paths import FASHION
from harness.workspace import write_idx

X = np.array([[1.5, -2], [3, 4.25], [0, 600]], np.float32)
Y = np.array([2, 0, 1])
TABLE = "a,b,label\n1.5,-2,2\n3,4.25,0\n0,600,1\n"


def save(directory, x=X, y=Y, names=("x.npy", "y.npy")):
    for name, array in zip(names, (x, y), strict=True):
        (directory / name).parent.mkdir(exist_ok=True)
        np.save(directory / name, array)
    return directory


def table(directory, content, name="rows.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def assert_holds(split, x=X, y=Y):
    np.testing.assert_array_equal(split.inputs, x.ravel())
    np.testing.assert_array_equal(split.labels, y.ravel())


@pytest.mark.parametrize("order", "<>")
def test_every_type_of_array_reads_as_numpy_converts_it(tmp_path, order):
    random = np.random.default_rng(1)
    for index, name in enumerate(
        ["b1", "i1", "i2", "i4", "i8", "u2", "u4", "u8", "f4", "f8", "f2"]
    ):
        x = random.integers(-(2**62), 2**62, (3, 4, 5, 2)).astype("i8" if "f" in name else name)
        if name == "f2":
            x = np.arange(2**16, dtype=np.uint16).view(np.float16)
            x = x[np.isfinite(x)].reshape(2, -1, 1, 1)
        x = x.astype(order + name)
        y = (np.arange(len(x)) % 2).astype(order + name).reshape(-1, 1)
        save(tmp_path, y=y)
        with (tmp_path / "x.npy").open("wb") as file:
            np.lib.format.write_array(file, x, version=(index % 3 + 1, 0))
        data = load(tmp_path).train
        assert data.shape == x.shape[1:]
        assert_holds(data, x.astype(np.float32), y)


def test_bytes_are_pixels_as_in_idx(tmp_path):
    images = np.arange(252, dtype=np.uint8).reshape(3, 7, 12)
    arrays = load(save(tmp_path, images)).train
    write_idx(tmp_path / "t10k-images-idx3-ubyte.gz", images)
    write_idx(tmp_path / "t10k-labels-idx1-ubyte", Y.astype(np.uint8))
    idx = load(tmp_path / "t10k-images-idx3-ubyte.gz").train
    assert_holds(idx, arrays.inputs)
    assert arrays.shape == idx.shape == (7, 12, 1)
    assert arrays.inputs.max() == pytest.approx(251 / 255)


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (np.asfortranarray(X), Y, "x.npy: it is in Fortran order"),
        (X.astype(object), Y, "x.npy: it holds pickled"),
        (X.astype(complex), Y, 'x.npy: its type is "<c16"'),
        (np.zeros(3, "f4,f4"), Y, "x.npy: it holds records"),
        (X[:, 0], Y, "x.npy: its shape is (3), but"),
        (np.zeros((3, 3, 8, 8)), Y, "channels first"),
        (X[:0], Y[:0], "holds nothing"),
        (np.where(X == 3, np.nan, X), Y, "x.npy: sample 1 holds NaN"),
        (X.astype(float) * 1e37, Y, "x.npy: sample 2 holds NaN, or a value that is infinite"),
        (X, Y[:2], "holds 3 samples, but"),
        (X, np.eye(3), "one-hot"),
        (X, Y / 2, "y.npy: sample 2 has the label 0.5, which is not a whole"),
        (X, Y - 1, "y.npy: sample 1 has the label -1"),
        (X, Y * 5, "y.npy: sample 0 has the label 10, but train.classes is 10"),
    ],
)
def test_an_unfit_array_is_refused(tmp_path, x, y, cause):
    assert cause in refusal(save(tmp_path, x, y))
    assert cause in refusal(tmp_path, check=1)


def test_archives_and_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "all.npz", x=X, y=Y)
    assert "unzip it" in refusal(tmp_path / "all.npz")
    assert "unzip it" in refusal(tmp_path)
    (save(tmp_path) / "x.npy").write_bytes(pickle.dumps(X))
    assert "it is a pickle" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("content", "label"),
    [
        (TABLE, ""),
        (TABLE.encode("utf-8-sig"), ""),
        (TABLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"), ""),
        (gzip.compress(TABLE.encode()), ""),
        (TABLE.replace("\n", "\r"), ""),
        (TABLE.replace("\n", ",\n\n,,\n"), ""),
        ("sep=;\n" + TABLE.replace(",", ";"), ""),
        ("1,5;-2;2\n3;4,25;0\n0;600;1", ""),
        ('"a\n;""x""", b , y\n"1,5", -2 ,"2"\n+3,"4,25",0\nFalse,6e2,True', ""),
        (",Class,a,b\n0,2,1.5,-2\n1,0,3,4.25\n2,1,0,600\n", ""),
        ("a,kind,b\n1.5,2,-2\n3,0,4.25\n0,1,600\n", "kind"),
        ("2,1.5,-2\n0,3,4.25\n1,0,600\n", "1"),
        ("0,kind,1\n1.5,2,-2\n3,0,4.25\n0,1,600\n", "-2"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content, label):
    data = load(table(tmp_path, content), label=label).train
    assert_holds(data)
    assert data.shape == (1, 2, 1)
    assert data.fingerprint == load(save(tmp_path) / "x.npy").train.fingerprint


def test_rows_are_whole_wherever_a_read_ends(tmp_path):
    random = np.random.default_rng(2)
    x, y = random.normal(size=(40_000, 3)).astype(np.float32), random.integers(0, 10**6, 40_000)
    rows = "".join(f'{a},"{b}", {c},"{d}"\r\n' for (a, b, c), d in zip(x.tolist(), y, strict=True))
    assert_holds(load(table(tmp_path, rows), classes=10**6).train, x, y)
    assert "rows.csv:40001: " in refusal(table(tmp_path, rows + "1,2"), classes=10**6)
    assert run(tmp_path, check=1, classes=10**6) == "small\n"


def test_names_of_classes_are_numbered_in_sorted_order(tmp_path):
    table(tmp_path, "1.5,-2,owl\n3,4.25,cat\n0,600,dog\n", "train.csv")
    table(tmp_path, "a,b,kind\n1,2,dog\n", "test.csv")
    for _ in range(2):
        data = load(tmp_path, cache=tmp_path / "cache")
        assert_holds(data.train)
        assert data.test.labels.tolist() == [1]
    assert 'train.csv:3: column 3 holds "dog", which makes 3' in refusal(tmp_path, classes=2)
    table(tmp_path, "1,2,emu\n", "test.csv")
    assert 'the class "emu", which the training data has not' in refusal(tmp_path)


@pytest.mark.parametrize(
    ("content", "label", "cause"),
    [
        (TABLE + "1,,2\n", "", ':5: column 2 ("b") is empty'),
        (TABLE + "NaN,1,2\n", "", ':5: column 1 ("a") holds "NaN", a missing value'),
        (TABLE + "1e39,1,2\n", "", "infinite"),
        ("1,x,2,3\n1,2,3,4\n", "", ':1: column 2 holds "x", which is not a number'),
        ("1,#REF!,2,cat\n1,2,3,dog\n", "", ':1: column 2 holds "#REF!"'),
        (TABLE + "1,5,1,2\n", "", ":5: this row has 4 columns, and the table has 3"),
        (TABLE + '1,"2,3\n', "", ":5: a quote opens here"),
        (TABLE + '"1,50",1,2\n', "", "use one decimal mark"),
        ("1,500\t1\n2\t0\n", "", ':1: the comma in "1,500" may mark decimals or thousands'),
        (TABLE + "1,1,10\n", "", "the label 10, but train.classes is 10"),
        ("1 2 0\n3 4 1\n", "", ":1: this row has one column"),
        ("5,0,0\n7,9,0\n", "", "column 3 is taken for the label, but is the same in every row"),
        ("class,target\n1,2\n", "", "could both be the label"),
        ("a,b,label\n", "", "a header and no samples"),
        (TABLE, "lable", 'did you mean "label"?'),
        (TABLE, "0", "the columns are 1 to 3"),
    ],
)
def test_an_unfit_table_is_refused(tmp_path, content, label, cause):
    assert cause in refusal(table(tmp_path, content), label=label)


def test_the_test_table_has_the_columns_of_the_training_table(tmp_path):
    table(tmp_path, TABLE, "train.csv")
    table(tmp_path, TABLE.replace("a,b", "b,a"), "test.csv")
    assert 'has the column "b" where the training data has "a"' in refusal(tmp_path)
    table(tmp_path, "1,2\n", "test.csv")
    assert "a training sample has 2 values and a test sample 1" in refusal(tmp_path, check=1)


@pytest.mark.parametrize("form", ["{0}_{1}.npy", "{1}_{0}.npy", "pets.{1}.{0}.npy", "{1}/{0}.npy"])
@pytest.mark.parametrize("held_out", ["test", "val"])
def test_a_directory_holds_both_splits(tmp_path, form, held_out):
    save(tmp_path, names=[form.format(role, "train") for role in "Xy"])
    save(tmp_path, X[:1], Y[:1], [form.format(role, held_out) for role in ("images", "labels")])
    (tmp_path / "notes.txt").write_text("These are pets.")
    data = load(tmp_path)
    assert_holds(data.train)
    assert_holds(data.test, X[:1], Y[:1])


def test_each_split_may_have_a_directory_of_one_idx_pair(tmp_path):
    for directory, stem, count in (("train", "t10k", 3), ("test", "train", 2)):
        (tmp_path / directory).mkdir()
        write_idx(tmp_path / directory / f"{stem}-images.idx3-ubyte", np.ones((count, 2, 2), "u1"))
        write_idx(tmp_path / directory / f"{stem}-labels.idx1-ubyte", np.ones(count, "u1"))
    data = load(tmp_path / "train", test_data=tmp_path / "test")
    assert (data.train.size, data.test.size) == (3, 2)
    assert load(tmp_path / "train").test is None


def test_the_names_of_mnist_come_first(tmp_path):
    (tmp_path / "raw").mkdir()
    for count, stem in enumerate(["train", "t10k", "emnist-train", "val"], 1):
        write_idx(tmp_path / f"raw/{stem}-images-idx3-ubyte", np.ones((count, 2, 2), "u1"))
        write_idx(tmp_path / f"raw/{stem}-labels-idx1-ubyte", np.ones(count, "u1"))
    table(tmp_path, TABLE)
    data = load(tmp_path)
    assert (data.train.size, data.test.size) == (1, 2)


def test_checkpoints_still_know_fashion_mnist():
    assert load(FASHION, ids="").train.fingerprint == "60000 samples with checksum d63ca463ce92538f"


def test_an_unclear_directory_is_refused(tmp_path):
    assert "has no train-images-idx3-ubyte" in refusal(tmp_path)
    np.save(tmp_path / "x.npy", X)
    assert "has no labels for x.npy" in refusal(tmp_path)
    assert "is numbers, but bert" in refusal(save(tmp_path), model="bert")
    save(tmp_path, names=("x_old.npy", "y_old.npy"))
    assert "which to use is unclear" in refusal(tmp_path)
    assert_holds(load(tmp_path / "x_old.npy").train)
    table(tmp_path, TABLE)
    assert "two formats" in refusal(tmp_path)
