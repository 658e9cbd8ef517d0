"""Mistakes in the words after `sgang`."""


def test_unexpected_words_are_given_in_their_order(workspace):
    said = workspace.run("sgang", "get", "job", "one", "--two", "three", status=2).err
    assert "not expected: one --two three;" in said


def test_a_sandbox_command_without_its_dashes_is_explained(workspace):
    said = workspace.run("sgang", "sandbox", "srun", "-N2", "hostname", status=2).err
    assert "srun -N2 hostname; a command for the sandbox goes after --" in said


def test_a_mistake_in_set_is_reported_once_for_several_files(workspace):
    files = [workspace.write_job(name, command="true") for name in "ab"]
    said = workspace.run("sgang", "validate", *files, "--set", "name", status=2).err
    assert said.count("expected KEY=VALUE") == 1
