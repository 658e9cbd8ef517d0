"""The commands of the README and of the first job's page, as they are printed."""

import re

from harness.packages import readme
from harness.paths import ROOT
from harness.ranks import assert_reduced


def scripts(page):
    return re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_first_job_works(cluster):
    cluster.run("bash", "-ec", readme("cat > job.yaml"), seconds=300)
    job = cluster.get("fashion")
    assert (job["resumed_from"], job["step"], len(job["ranks"])) == (469, 938, 3)
    assert (cluster.path / "weights.safetensors").stat().st_size > 4 * 397_510


def test_the_readmes_own_program_works(cluster):
    debian = cluster.path_with("/usr/bin") | {"USE_LIBUV": "0"}
    output = cluster.run("bash", "-ec", readme("sgang new"), env=debian, seconds=300).out
    assert_reduced(cluster.logs("pytorch"), 2)
    assert output.count("the ranks add up to 3") == 4


def test_the_first_jobs_page_works(cluster):
    (cluster.path / "site.yaml").write_text("restart: {silence: 5s}")
    site = {"SGANG_SITE": str(cluster.path / "site.yaml")}
    pages = iter(scripts("docs/first-job.md"))

    def next_section():
        return cluster.run("bash", "-ec", next(pages), env=site).out

    next_section()
    cluster.training(3, name="first")
    assert "Running" in next_section()
    next_section()
    cluster.wait_until(lambda job: "n4" in [rank["node"] for rank in job["ranks"]], "first")
    assert cluster.training(3, name="first")["resumed_from"] is None
    next_section()
    cluster.wait_until(lambda job: job["resumed_from"], "first")
    assert cluster.training(2, name="first")["restarts"] == 1
    assert "kept its checkpoints" in next_section()
    assert (cluster.path / "first.safetensors").stat().st_size > 4 * 397_510
    assert list(pages) == []
