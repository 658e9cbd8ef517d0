"""The search for the name that was meant."""


def test_only_the_first_mistyped_volumes_are_searched_for(workspace):
    site = workspace.path / "config/sgang/site.yaml"
    site.parent.mkdir(parents=True, exist_ok=True)
    site.write_text("volumes:\n" + "".join(f"  corpus-{i}: /sets/{i}\n" for i in range(200)))
    job = workspace.write_job(command="true", volumes=[f"korpus-{i}:/m/{i}" for i in range(200)])
    warnings = workspace.run("sgang", "validate", job).err
    assert warnings.count("no site file or manifest defines") == 200
    assert warnings.count("did you mean") == 10
    assert '"korpus-3"; did you mean "corpus-3"?' in warnings
