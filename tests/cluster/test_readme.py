import re

from harness.paths import ROOT


def test_the_readmes_first_job_works(cluster):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    [script] = [block for block in blocks if "sgang submit" in block]
    cluster.run("bash", "-e", "-c", script, seconds=300)
    job = cluster.get("fashion")
    assert (job["resumed_from"], job["step"], len(job["ranks"])) == (469, 938, 3)
    assert (cluster.path / "weights.safetensors").stat().st_size > 4 * 397_510
