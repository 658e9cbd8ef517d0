"""Tables as people and their spreadsheets save them."""

import random
import re
import stat

import numpy as np
import pytest
from data.data_dump import load, refusal, run

HEADER = ["span", "tail", "grams", "bird"]
BIRDS = ["owl", "wren", "émeu"]


def samples(classes=BIRDS, count=18):
    draw = random.Random(7)
    return [
        [f"{draw.uniform(-2, 9):.2f}", f"{draw.uniform(1, 3):.1f}", str(draw.randint(200, 4000)), c]
        for c in (classes * count)[:count]
    ]


ROWS = samples()
SUMS = [f"{sum(float(row[i]) for row in ROWS):g}" for i in range(3)]


def text(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def save(directory, content, name="birds.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def numbered(*names, start=0):
    rows = [[str(i)] * len(names) + row for i, row in enumerate(ROWS, start)]
    return text([[*names, *HEADER], *rows])


def changed(row, column, cell, rows=ROWS):
    rows = [list(one) for one in rows]
    rows[row][column] = cell
    return text([HEADER, *rows])


def grouped(group, point):
    def cell(value):
        return f"{float(value):,.2f}".translate({ord(","): group, ord("."): point})

    return text([HEADER, *([f'"{cell(v)}"' for v in row[:3]] + row[3:] for row in ROWS)], ";")


CLEAN = text([HEADER, *ROWS])
SAME = {
    "title": "Birds ringed in May\n" + CLEAN,
    "padded title": "Birds ringed in May,,,\n,,,\n" + CLEAN,
    "title and no header": "Birds\n" + text(ROWS),
    "export details": 'Birds, ringed, 5" and up\nYear,2031\n\n' + CLEAN,
    "details above semicolons": "a, b\nc, d\n" + CLEAN.replace(",", ";").replace(".", ","),
    "names of groups": "size,,weight,\n" + CLEAN,
    "gap": text([[*row[:1], "", *row[1:]] for row in [HEADER, *ROWS]]),
    "remarks": text([[*HEADER, "Remarks"], *([*r, "ill" * (r[3] == "owl")] for r in ROWS)]),
    "subtotal": text([HEADER, *ROWS, [*SUMS, "Bird Total"], [*SUMS, "Grand Total"]]),
    "margin": text([["", *row] for row in [HEADER, *ROWS]]),
    "pandas twice": numbered("", "Unnamed: 0"),
    "pandas thrice": numbered("Unnamed: 0.1", "Unnamed: 0"),
    "R twice": numbered('""', "X", start=1),
    "R's write.table": numbered("", start=1)[1:],
    "counter": numbered("No.", start=1),
    "identifiers": text(
        [["ring_id", *HEADER], *([f"R{7 * i % 18}", *r] for i, r in enumerate(ROWS))]
    ),
    "numbered columns": "0,1,2,bird\n" + text(ROWS),
    "wavelengths": "400,410,420,bird\n" + text(ROWS),
    "two frames": "0,1,2,0\n" + text(ROWS),
    "two frames and their index": numbered("").replace("span,tail,grams,bird", "0,1,2,0"),
    "empty column with a name": text([["age", *HEADER], *(["", *row] for row in ROWS)]),
    **{name: numbered(name, start=1) for name in ("userid", "CustomerID", "Case", "N°")},
    "numbered columns and rows": numbered("").replace("span,tail,grams", "0,1,2"),
    "two files joined": text([HEADER, *ROWS[:5]]) + "\ufeff" + text([HEADER, *ROWS[5:]]),
    "totals": CLEAN + text([[*SUMS, "Total"]]),
    "totals headed at the left": CLEAN + text([["Sum:", *SUMS[1:], ""]]),
    "3,188.25": grouped(",", "."),
    "3.188,25": grouped(".", ","),
    "3 188,25": grouped("\u202f", ","),
    "3'188.25": grouped("'", "."),
    "grouped integers": text([HEADER, *([*r[:2], f'"{int(r[2]):,}"', r[3]] for r in ROWS)]),
    "space in quotes": changed(3, 3, '" owl\u00a0"'),
    "detached accent": changed(2, 3, "e\u0301meu"),
}


@pytest.mark.parametrize("form", SAME)
def test_a_table_as_it_was_saved_gives_the_clean_ones_samples(tmp_path, form):
    path = save(tmp_path, SAME[form])
    data = load(path)
    assert data.classes == sorted(BIRDS)
    assert data.train.labels.tolist() == [0, 1, 2] * 6
    np.testing.assert_array_equal(data.train.inputs, np.float32([r[:3] for r in ROWS]).ravel())
    # As the first release had it, so that its checkpoints resume.
    assert data.train.fingerprint == "18 samples with checksum 16c22be75ea11522"
    assert run(path, check=1) == "small\n"


WHOLE = [[row[2], "3", row[3]] for row in ROWS]
POINTED = [[f"{int(row[0]):,}".replace(",", "."), *row[1:]] for row in WHOLE]
DIGITS = [[str(3 * i % 10), row[0], str(i % 3)] for i, row in enumerate(ROWS)]


def made(header, row, count=60):
    return header + "\n" + text([map(str, row(i)) for i in range(count)])


def real(i):
    return f"{i * 37 % 101 / 8:.2f}"


def with_class(rare, rows, common):
    return made("a,b,bird", lambda i: [real(i), i % 7, rare if i in rows else common[i % 2]])


UNCLEAR = {
    "capital": (changed(6, 3, "Owl"), ':8: column 4 .* "Owl", and line 2 has "owl"'),
    "period": (changed(6, 3, "owl."), ":8: .*spell one class one way"),
    "swapped letters": (changed(4, 3, "wern"), ':6: .*"wern", and line 3 has "wren"'),
    "dashes for units": (text([HEADER, ["-"] * 4, *ROWS]), ":2: .*a row of units"),
    "totals on top": (text([HEADER, [*SUMS, "Total"], *ROWS]), ":2: .*sums the table up"),
    "no accent": (changed(5, 3, "emeu"), ":7: .*spell one class one way"),
    "plural": (with_class("owls", (7, 40), BIRDS), ':9: .*"owls", and line 2 has "owl"'),
    "initial": (with_class("Y", (7,), ["yes", "no"]), ':9: .*"Y", and line 2 has "yes"'),
    "two summaries": (CLEAN + text([[*SUMS, "Alles"], ["1", "2", "3", "Avg."]]), ":20: .*totals"),
    "short frames": (made("0,1,0", lambda i: [real(i), 2 + i % 7, i % 2]), ":1: .*of the columns"),
    "several identifiers": (
        made("number,a,b_id,id,label", lambda i: [i, real(i), 7 * i, i, i % 2]),
        r":2: column 1 .*decide on column 3 .*to \[number, id\] to leave it out, or .* \[id\] ",
    ),
    "text input": (changed(0, 1, "long"), r":2: .*set train.ignore to \[tail\] to leave"),
    "class called note": (
        made("note,pitch,force", lambda i: ["CDE"[i % 3], real(i), i % 10]),
        ':2: column 1 .* holds "C", .*unless train.label',
    ),
    "churn first": (
        made("churn,age,products", lambda i: [i % 2, real(i), 1 + i % 4]),
        ":2: column 1 .* be the label .* set train.label to 1 or 3",
    ),
    "type first": (
        made("type,age,legs", lambda i: [i % 3, real(i), i % 8]),
        ":2: column 1 .* be the label",
    ),
    "full width": (changed(6, 3, "\uff4f\uff57\uff4c"), ":8: .*spell one class one way"),
    "one capital letter": (changed(4, 3, "M", samples(["m", "f"])), ":6: .*one class one way"),
    "letter for a digit": (changed(4, 3, "O", samples(["0", "1"])), ":6: .*mix numbers and names"),
    "letter in a short table": ("a,b\n1,0\n2,1\n3,x\n", ":4: .*mix numbers and names"),
    "line break": (changed(1, 3, '"barn\nowl"'), ":3: .*no line break"),
    "units": (text([HEADER, ["cm", "cm", "g", ""], *ROWS]), ":2: .*a row of units"),
    "title with a comma": ("Birds, ringed\n" + text(ROWS), ":1: .*if it is a title"),
    "note": (CLEAN + "Source: ringers\n", ':20: .*remove "Source: ringers" if it is a note'),
    "uneven numbers": ("400,7,420,bird\n" + text(ROWS), ":1: .*if this is a header"),
    "three numbered columns": ("0,1,2\n1.5,2,0\n2.5,3,1\n", ":1: .*numbers of the columns"),
    "damaged first row": ("NA,NA,NA,owl\n" + text(ROWS), ":1: .*a missing value"),
    "counter and no header": (numbered("").split("\n", 1)[1], ":1: column 1 counts the rows"),
    "totals in other words": (CLEAN + text([[*SUMS, "Yhteensä"]]), ":20: .*totals of the rows"),
    "totals that are out": (CLEAN + "1,2,3,Total\n", ":20: .*sums the table up"),
    "means": (CLEAN + "1,2,3,Average\n", ":20: .*sums the table up"),
    "names first": (text([r[3:] + r[:3] for r in [HEADER, *ROWS]]), ":2: .*unless train.label"),
    "label first, by name": (text([["digit", "a", "b"], *DIGITS]), ":2: column 1 .* be the label"),
    "label first, by count": (text(DIGITS), ":1: column 1 could be the label"),
    "label first, by its numbers": (
        made("", lambda i: [i % 2, real(i), 1 + i % 4]).lstrip(),
        ":1: column 1 could be the label",
    ),
    "label before answers": (
        made("", lambda i: [i % 3, *(i * k % 7 for k in range(1, 6))]).lstrip(),
        ":1: column 1 could be the label",
    ),
    "label before traits": (
        made("family,hair,eggs,milk,tail", lambda i: [i % 7, *(i >> k & 1 for k in range(4))]),
        ":2: column 1 .* be the label",
    ),
    "Y and y": (with_class("Y", range(0, 60, 5), "yn"), ':[24]: .*"[Yy]", and .*one class one way'),
    "No and no": (with_class("No", range(1, 60, 4), ["yes", "no"]), ":[35]: .*one class one way"),
    "point, semicolons": (text(POINTED, ";"), r'the point in "\d\.\d{3}" may mark decimals or'),
    "point, tabs": (text(POINTED, "\t"), r'the point in "\d\.\d{3}" may mark decimals or'),
    "two marks": (changed(3, 0, '"1,5"'), ':5: .*"1,5", but line 2 has .*one decimal mark'),
    "Windows-1252": (CLEAN.encode("cp1252"), r":4:\d+: this is not UTF-8"),
    "unmarked UTF-16": (CLEAN.encode("utf-16-le"), ":1:2: text cannot hold a NUL"),
    "cut UTF-16": (CLEAN.encode("utf-16")[:-1], r":19:\d+: this is not UTF-16"),
}


@pytest.mark.parametrize("form", UNCLEAR)
def test_an_unclear_table_is_refused_with_line_and_cause(tmp_path, form):
    content, cause = UNCLEAR[form]
    message = refusal(save(tmp_path, content))
    assert re.search(cause, message), message


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["1", "2", "3+"], None),
        (["3+", "1", "2"], None),
        (["A", "a", "B"], None),
        (["AaBb", "AABB", "aabb"], None),
        (["CM7", "Cm7", "G7"], None),
        (["ban", "bàn", "bán"], None),
        (["C+", "C-", "C"], None),
        (["total", "partial", "average"], None),
        (["target", "decoy", "none"], None),
        (['"9"" nail"', '"bolt, hex"', "nut"], ['9" nail', "bolt, hex", "nut"]),
    ],
)
@pytest.mark.parametrize("header", [[HEADER], []])
def test_classes_keep_their_names(tmp_path, cells, names, header):
    data = load(save(tmp_path, text(header + samples(cells))))
    assert [data.classes[label] for label in data.train.labels] == (names or cells) * 6


DOUBTFUL = {
    "user_id": made("user_id,item,label", lambda i: [i % 1200, i // 1200, i % 5], 3600),
    "Id": made("Vg,Id,label", lambda i: [real(i), 1000 + i * 7919 % 9001, i % 2]),
    "index": made("density,index,label", lambda i: [real(i), 1400 + i * 7 % 97, i % 2]),
    "number": made("number,rest,label", lambda i: [i, i % 3, i % 2]),
    "1": made(",b,label", lambda i: [real(i), i % 7, i % 2]),
    "level_0": made("level_0,b,label", lambda i: [i * i % 59, real(i), i % 2]),
    "No": made("No,b,label", lambda i: [1 + i + i // 3, real(i), i % 2]),
}


@pytest.mark.parametrize("column", DOUBTFUL)
def test_the_user_says_whether_a_doubtful_column_is_an_input(tmp_path, column):
    path = save(tmp_path, DOUBTFUL[column])
    advice = f"set train.ignore to [{column}] to leave it out, or train.ignore to [] to make it"
    assert advice in refusal(path)
    both = np.loadtxt(path, np.float32, delimiter=",", skiprows=1)[:, :2]
    np.testing.assert_array_equal(load(path, ignore="").train.inputs, both.ravel())
    other = both[:, 0 if column in ("Id", "index") else 1]
    np.testing.assert_array_equal(load(path, ignore=column).train.inputs, other)


def test_ignored_columns_must_be_there_and_leave_a_table(tmp_path):
    path = save(tmp_path, CLEAN.replace("bird", "label"))
    assert 'did you mean "grams"?' in refusal(path, ignore="gram")
    assert "leaves no column for an input" in refusal(path, ignore="1,tail,-2")
    assert "is the label, and is in train.ignore" in refusal(path, ignore="4", label="label")


ORDINARY = {
    "refractive index": made("a,index,bird", lambda i: [i % 7, real(i), i % 2]),
    "ten values first": made("rating,a,bought", lambda i: [i * 7 % 10, real(i), i % 2]),
    "class_size": made("age,class_size,fit", lambda i: [15 + i % 4, 5 + i % 5, i % 2]),
    "sex first": made("sex,age,rings", lambda i: [i % 2, real(i), 1 + i % 5]),
    "type first": made("type,age,broke", lambda i: [i % 3, real(i), i % 2]),
    "scores": made("a,score,label", lambda i: [i % 7, f"{10 + i}.125" if i else 100, i % 2]),
    "a and A": with_class("A", range(0, 60, 5), "ab"),
    "index of levels": made("index,a,label", lambda i: [i % 4, real(i), i % 2]),
    "levels": made("a,b,label", lambda i: [i % 3 / 2, i % 3 / 2, i % 2]),
    "one IIIB": with_class("IIIB", (30,), ["IIIA", "IV"]),
    "one type D": with_class("type D", (30,), ["type A", "type B"]),
    "one A": with_class("A", (30,), ["AB", "O"]),
}


@pytest.mark.parametrize("form", ORDINARY)
def test_an_ordinary_table_is_read_as_it_stands(tmp_path, form):
    path = save(tmp_path, ORDINARY[form])
    data = load(path)
    assert (data.train.size, data.train.shape) == (60, (1, 2, 1))
    assert data.train.fingerprint == load(path, literal=1).train.fingerprint


@pytest.mark.parametrize("seed", range(20))
def test_a_row_of_averages_is_told_from_a_sample(tmp_path, seed):
    draw = np.random.default_rng(seed)
    rows, columns = 3 * draw.integers(4, 100), draw.integers(3, 9)
    values = draw.lognormal(size=(rows, columns)) * 10.0 ** draw.integers(-2, 4, columns)
    table = np.column_stack([values, np.arange(rows) % 3])
    path = tmp_path / "birds.csv"
    np.savetxt(path, table, "%.7g", ",", header="a," * columns + "label")
    assert load(path).train.size == rows
    with path.open("a") as file:
        np.savetxt(file, [table.mean(0)], "%.7g", ",")
    assert f":{rows + 2}: this row holds the averages" in refusal(path)


# With the fingerprints that the first release gave them.
LITERAL = {
    "id": (numbered("id"), "18 samples with checksum a260bd2ea27b6b21"),
    "totals": (SAME["totals"], "19 samples with checksum 16397ea8c4bc7837"),
    "wavelengths": (SAME["wavelengths"], "19 samples with checksum be8b56f580bf9b0c"),
    "capital": (UNCLEAR["capital"][0], "18 samples with checksum 90130764c58210aa"),
    "pandas twice": (SAME["pandas twice"], "18 samples with checksum a260bd2ea27b6b21"),
    "point": (UNCLEAR["point, semicolons"][0], "18 samples with checksum fea0f09014dc285a"),
}


@pytest.mark.parametrize("form", LITERAL)
def test_a_table_is_read_as_it_was_for_its_checkpoint(tmp_path, form):
    content, known = LITERAL[form]
    assert load(save(tmp_path, content), known=known).train.fingerprint == known


def test_another_checkpoint_changes_nothing(tmp_path):
    known = "18 samples with checksum 0"
    assert load(save(tmp_path, numbered("id")), known=known).train.shape == (1, 3, 1)
    assert "one class one way" in refusal(save(tmp_path, changed(6, 3, "Owl")), known=known)


def test_excels_unicode_text_is_a_table(tmp_path):
    path = save(tmp_path, CLEAN.replace(",", "\t").encode("utf-16"), "birds.txt")
    assert load(path).classes == sorted(BIRDS)


def test_a_job_names_what_it_leaves_out_and_keeps_its_columns(workspace):
    save(workspace.path, numbered("id"))

    def train(steps, *options, **keys):
        job = workspace.write_job(
            train={"data": "birds.csv", "hidden": 4, "batch": 6, "steps": steps, **keys},
            checkpoint={"dir": "saved"},
        )
        result = workspace.run("sgang", "engine", job, *options)
        return result.out + result.err

    assert "left out" not in train(1, literal=True)
    assert "is read literally, as it was for the checkpoint" in train(2)
    assert 'left out of the inputs: column 1 ("id")' in train(1, "--fresh")
    assert 'inputs: column 3 ("tail")' in train(1, "--fresh", ignore=["tail"])
    assert "left out" not in train(1, "--fresh", ignore=[])


def test_the_test_table_is_read_as_the_training_table_is(tmp_path):
    save(tmp_path, "id;label;a;b\n1;1;0,5;7\n2;3+;2,5;8\n3;1;1,5;9\n4;3+;1;2\n", "train.csv")
    for content in ("5;1;1.250;3\n", "1;1.250;3\n", "a;b;LABEL;id\n1.250;3;1;9\n"):
        save(tmp_path, content, "test.csv")
        for _ in range(2):
            test = load(tmp_path, cache=tmp_path / "cache").test
            assert (test.inputs.tolist(), test.labels.tolist()) == ([1250, 3], [0])
    save(tmp_path, "1.5,2,0\n2.5,3,1\n", "train.csv")
    save(tmp_path, "label,a,b\n1,1.5,0\n", "test.csv")
    assert "test.csv:1: the label is column 1" in refusal(tmp_path, check=1)


def test_a_row_far_down_can_decide_how_all_are_read(tmp_path):
    path = save(tmp_path, "a;bird\n" + "1.250;1\n1.750;2\n" * 80_000 + "0,5;3+\n0,5;3+\n")
    data = load(path, ids="0,160000")
    assert (data.classes, data.train.inputs.tolist()) == (["1", "2", "3+"], [1250, 0.5])
    assert run(path, check=1) == "small\n"


def test_a_long_name_is_not_compared_with_a_mistyped_label(tmp_path):
    path = save(tmp_path, "x" * 4_000_000 + ",tail,bird\n1,2,owl\n3,4,wren\n")
    message = refusal(
        path, label="diagnosis_at_first_visit", before=["prlimit", "--data=150000000"]
    )
    assert "no column has that name" in message
    assert len(message) < 1000


def test_only_its_owner_can_read_the_cache(tmp_path):
    path = save(tmp_path, CLEAN)
    (tmp_path / "left-open").mkdir(0o755)
    for cache in (tmp_path / "new/cache", tmp_path / "left-open"):
        load(path, cache=cache, before=["sh", "-c", 'umask 0; exec "$@"', "sh"])
        assert stat.S_IMODE(cache.stat().st_mode) == 0o700
        assert {stat.S_IMODE(file.stat().st_mode) for file in cache.iterdir()} == {0o600}
