"""validate and render, which need no Slurm."""

import json
import re

import pytest

from harness.paths import ROOT, SGANG

NO_SLURM = {"PATH": str(SGANG.parent)}


@pytest.mark.parametrize("template", sorted((ROOT / "job-templates").glob("*.yaml")))
def test_a_rendered_job_is_a_job_file_for_the_same_job(workspace, template):
    first = json.loads(workspace.run("sgang", "render", "--json", template, env=NO_SLURM).out)
    assert first["script"] == workspace.run("sgang", "render", template).out
    (workspace.path / "again.json").write_text(json.dumps(first["job"], indent="\t"))
    second = json.loads(workspace.run("sgang", "render", "--json", "again.json").out)
    assert second["job"] == first["job"]


def test_each_bad_file_is_named_with_its_line_and_cause(workspace):
    (workspace.path / "a.yaml").write_text("name: a\ncomand: x\n")
    (workspace.path / "b.yaml").write_text("name: b\ncommand: x\n")
    files = ["a.yaml", "b.yaml", "missing.yaml", "/dev/zero", "."]
    assert workspace.run("sgang", "validate", *files, status=2, env=NO_SLURM).err.splitlines() == [
        'a.yaml:2:1: unknown key "comand"; did you mean "command"?',
        "cannot open missing.yaml: No such file or directory",
        "/dev/zero:1:1: the file is larger than the limit of 256 KiB",
        "cannot read .: Is a directory",
    ]


def test_submitting_without_slurm_says_so_and_leaves_no_record(workspace):
    job = workspace.write_job(command="true")
    refusal = workspace.run("sgang", "submit", job, status=1, env=NO_SLURM)
    assert "sbatch is not on PATH" in refusal.err
    assert "no job named" in workspace.run("sgang", "get", "job", status=2).err


def test_bad_data_is_refused_before_anything_is_submitted(workspace):
    job = workspace.write_train_job()
    images = workspace.path / "data/train-images-idx3-ubyte"
    images.write_bytes(images.read_bytes()[:-1])
    refusal = workspace.run("sgang", "submit", job, status=2, env=NO_SLURM)
    assert re.match(rf"job.yaml:\d+:\d+: {images}: truncated", refusal.err)


def test_an_output_file_with_no_directory_is_refused(workspace):
    job = workspace.write_job(command="true", slurm={"output": "logs/%j.out"})
    assert "no directory" in workspace.run("sgang", "submit", job, status=2, env=NO_SLURM).err


def test_a_mistyped_command_gets_the_nearest(workspace):
    assert 'did you mean "submit"?' in workspace.run("sgang", "sumbit", status=2).err


def test_the_manual_lists_the_keys_as_the_parser_has_them(workspace):
    assert workspace.run("sgang", "keys").out in (ROOT / "docs/job-file.md").read_text()
