"""What Python's csv and gzip modules write is read as they would read it."""

import csv
import gzip
import io
import random

import pytest
from data.data_dump import load, refusal

PIECES = ["a", "é", " ", '"', '""', ",", ";", "\t", "|", "\n", "\r\n", "\r"]


@pytest.mark.parametrize("seed", range(12))
def test_quoted_cells_and_their_lines(tmp_path, seed):
    draw = random.Random(seed)
    separator = ",;\t|"[seed % 4]
    names = [f"{name}{''.join(draw.choices(PIECES[:9], k=4))}x" for name in ("owl", "wren")]
    # Some are longer than the reader's first piece.
    count = 60_000 if seed < 3 else 200
    rows = [
        [
            i * 7 % 1000,
            f"n{''.join(draw.choices(PIECES, k=draw.randrange(9)))}",
            i % 9,
            names[i % 2],
        ]
        for i in range(count)
    ]
    out = io.StringIO(newline="")
    end = ["\n", "\r\n", "\r"][seed % 3]
    quoting = draw.choice([csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    writer = csv.writer(out, delimiter=separator, lineterminator=end, quoting=quoting)
    writer.writerows([["span", "text", "tail", "label"], *rows])
    path = tmp_path / "birds.csv"
    path.write_bytes(out.getvalue().encode())
    data = load(path, ignore="text")
    assert data.train.inputs.tolist() == [value for row in rows for value in (row[0], row[2])]
    assert [data.classes[label] for label in data.train.labels] == [row[3] for row in rows]

    line = len(out.getvalue().splitlines()) + 1
    for last, cause in {
        '1,"a"b,2,owl': "column 2 goes on after its closing quote",
        '1,"a" "b",2,owl': "column 2 goes on after its closing quote",
        '1,"a\n\n,2,owl': "a quote opens here and never closes",
    }.items():
        path.write_bytes((out.getvalue() + last.replace(",", separator)).encode())
        assert f"birds.csv:{line}: {cause}" in refusal(path, ignore="text")


def test_stray_quotes_and_blanks_are_harmless(tmp_path):
    path = tmp_path / "nails.csv"
    rows = '1,5,9" nail\n\ufeff"2"\u00a0, "6" ,"bolt"\n3,1,9" nail\n4,2,"bolt"\x1a'
    path.write_text("span,tail,label\n" + rows)
    data = load(path, ignore="")
    assert data.train.inputs.tolist() == [1, 5, 2, 6, 3, 1, 4, 2]
    assert data.classes == ['9" nail', "bolt"]


@pytest.mark.parametrize("longest", [40, 5000, 1 << 20])
def test_gzip_members_are_joined(tmp_path, longest):
    draw = random.Random(longest)
    rows = [[draw.randrange(10**6), draw.randrange(10**6), i % 3] for i in range(60_000)]
    table = ("a,b,label\n" + "".join(f"{a},{b},{c}\n" for a, b, c in rows)).encode()
    out, rest = io.BytesIO(), io.BytesIO(table)
    while rest.tell() < len(table):
        name = "n" * draw.randrange(30)
        with gzip.GzipFile(name, "wb", draw.choice([0, 1, 6]), out, mtime=0) as member:
            member.write(rest.read(draw.randrange(longest)))
    whole = out.getvalue()
    path = tmp_path / "table.csv.gz"
    for padding in (b"", bytes(512)):
        path.write_bytes(whole + padding)
        assert load(path, ignore="").train.inputs.tolist() == [v for row in rows for v in row[:2]]
    path.write_bytes(whole[:-3])
    assert "table.csv.gz: truncated" in refusal(path, ignore="")
    path.write_bytes(whole[:-6] + bytes([whole[-6] ^ 1]) + whole[-5:])
    assert "table.csv.gz: damaged" in refusal(path, ignore="")
