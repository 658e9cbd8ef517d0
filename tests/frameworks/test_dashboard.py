"""The dashboard in headless Chromium. It leaves pictures of each page in its directory."""

import json
import os
from pathlib import Path

import pytest

from harness.browser import Browser
from harness.cluster import Cluster
from harness.paths import BUILD, FASHION
from harness.trials import Trial
from harness.workspace import wait_for

MARKUP = '<b id="injected">bold</b> & <img src="x"> </script>'


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dashboard"), "--gpus", "a100:4") as cluster:
        fashion = cluster.write_job(
            "fashion",
            roles={"worker": {"nodes": 2}},
            train={"data": str(FASHION), "epochs": 100},
            checkpoint={"every": 1000},
        )
        broken = cluster.write_job(
            "broken", command=["sh", "-c", 'echo "$0"; exit 3', MARKUP], restart={"max": 0}
        )
        gpus = {"worker": {"nodes": 3, "gpus": 3}}
        names = ("finetune", "next")
        holders = [cluster.write_job(name, roles=gpus, command="sleep 900") for name in names]
        cluster.run("sgang", "submit", fashion, broken)
        cluster.run("sgang", "submit", *holders, env={"LD_LIBRARY_PATH": str(BUILD / "tests/nvml")})
        cluster.ended("broken")
        yield cluster, Browser(cluster)


def serve(cluster, browser, *command):
    cluster.start(f"sgang {' '.join(command)} --json", command[0])
    out = cluster.path / f"{command[0]}.out"
    server = json.loads(wait_for(lambda: out.exists() and out.read_text(), "the address"))
    browser.call("Page.navigate", url=server["url"])
    return server


def look(cluster, browser, name):
    """Also checks that the two schemes differ, and that nothing sticks out of the window."""
    colours = set()
    for scheme in ("dark", "light"):
        browser.photograph(cluster.path / f"{name}-{scheme}.png", scheme)
        colours.add(browser.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")


def follow(browser, link):
    browser.wait(f'a[href="{link}"]')
    browser.evaluate(f"document.querySelector('a[href=\"{link}\"]').click()")


def test_every_page(site):
    cluster, browser = site
    server = serve(cluster, browser, "dashboard")
    follow(browser, "#/job/fashion")
    browser.wait(".curve")
    curve = "document.querySelector('.curve').getAttribute('d')"
    first = browser.evaluate(curve)
    wait_for(lambda: browser.evaluate(curve) != first, "the plot to move")
    cluster.kill(cluster.training(2, 2500, "fashion", 300)["ranks"][1]["pid"])
    browser.wait("line.restart", "worker-1 on n2 was killed by SIGKILL")
    cluster.training(2, 5000, "fashion", 300)
    browser.wait("path.checkpoint", "checkpoint of step 5,000")
    assert {"worker-0", "worker-1"} < set(browser.texts("td"))
    browser.resize(1280, 900)
    look(cluster, browser, "job")
    cluster.run("sgang", "suspend", "fashion")
    browser.type("input", "sigkill")
    browser.wait("mark", "SIGKILL")
    assert all("SIGKILL" in line for line in browser.texts(".log div"))
    browser.resize(400, 900)
    look(cluster, browser, "narrow")
    browser.resize(1280, 500)

    follow(browser, "#/nodes")
    browser.wait("td", "3 of 4 a100")
    browser.wait("td", "41%")
    assert len(browser.texts(".slot.taken")) == 9
    look(cluster, browser, "nodes")

    follow(browser, "#/jobs")
    browser.wait("td", "Suspended")
    look(cluster, browser, "jobs")
    browser.type("input", "failed")
    wait_for(lambda: browser.texts("td a") == ["broken"], "the filter")

    assert browser.seen("Runtime.exceptionThrown") + browser.seen("Log.entryAdded") == []
    urls = [sent["request"]["url"] for sent in browser.seen("Network.requestWillBeSent")]
    assert all(url.startswith(server["url"]) for url in urls)
    cluster.kill(server["pid"], "TERM")
    browser.wait("#trouble", "The server has ended")


def test_an_unchanged_trainer_script_shows_its_figures_and_its_rescue(cluster):
    python = Path(os.environ["SGANG_ENVIRONMENTS"]) / "frameworks/bin/python"
    Trial(cluster, str(python), "hf_trainer.py", steps=10**5).submit([(40, "forward", [1], "kill")])
    cluster.wait_until(lambda job: job["step"] > 100, seconds=180)
    browser = Browser(cluster)
    serve(cluster, browser, "dashboard")
    follow(browser, "#/job/job")
    browser.wait(".curve")
    browser.wait("line.restart", "worker-1 on n2 was killed by SIGKILL")
    browser.resize(1280, 900)
    look(cluster, browser, "rescued")
    text = " ".join(browser.texts("main")).lower()
    assert all(word in text for word in ("100,000", "loss", "samples/s", "left", "rescue")), text


def test_a_programs_words_stay_text_in_the_logviewer(site):
    cluster, browser = site
    serve(cluster, browser, "logviewer", "broken")
    browser.wait(".log", MARKUP)
    assert browser.texts(".notice pre") == [MARKUP]
    browser.type("input", "<b")
    browser.wait("mark", "<b")
    assert browser.texts("#injected, main img, nav:not([hidden])") == []
    browser.resize(1280, 800)
    look(cluster, browser, "failed")
