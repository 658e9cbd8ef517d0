import json
import shutil

import pytest

from harness.sysfs import Machine, eight_rails

RAILS = [f"mlx5_{number}:1" for number in range(4, 12)]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "sys"


@pytest.fixture
def show(workspace, root):
    return lambda *options: json.loads(
        workspace.run("sgang", "fabric", "--sysfs", root, "--json", *options).out
    )


def chosen(report):
    return [rank["device"] and f"{rank['device']}:{rank['port']}" for rank in report["ranks"]]


def test_eight_gpus_get_their_own_rails_and_cores(root, show):
    eight_rails(root)
    report = show()
    assert chosen(report) == RAILS
    assert (len(report["gpus"]), report["ports"][0]["gbps"]) == (8, 200)
    assert [rank["cpus"] for rank in report["ranks"]][3:5] == ["12-15,44-47", "16-19,48-51"]
    assert "under the PCI switch of GPU 7" in report["ranks"][7]["reason"]
    assert report["ranks"][0]["environment"]["NCCL_IB_HCA"] == "=" + ",".join(RAILS)
    assert chosen(show("--ranks", "4")) == RAILS[::2]


def test_a_gpu_whose_port_is_down_takes_one_on_its_own_numa_node(root, show):
    eight_rails(root, down=4)
    report = show()
    assert chosen(report) == [*RAILS[:4], RAILS[5], *RAILS[5:]]
    assert "mlx5_8" not in report["ranks"][0]["environment"]["NCCL_IB_HCA"]
    assert [port["active"] for port in report["ports"]].count(False) == 1


def test_two_ports_of_one_card_are_both_used(root, show):
    machine = Machine(root)
    for slot in range(4):
        machine.gpu(0, slot)
    machine.card("mlx4_0", 0, 56, up=(True, True))
    assert chosen(show()) == ["mlx4_0:1", "mlx4_0:2"] * 2


@pytest.mark.parametrize(
    ("name", "gbps", "link", "fast_link"),
    [
        ("mlx5_1", 100, "InfiniBand", "InfiniBand"),
        ("mlx5_bond_0", 400, "Ethernet", "Ethernet"),
        ("mlx5_1", 400, "Ethernet", "InfiniBand"),
    ],
)
def test_a_nearer_port_is_passed_over_if_it_is_slow_bonded_or_not_infiniband(
    root, show, name, gbps, link, fast_link
):
    machine = Machine(root)
    machine.gpu(0)
    machine.card(name, 0, gbps, link)
    machine.card("mlx5_10", 7, 200, fast_link)
    assert show()["ranks"][0]["environment"]["NCCL_IB_HCA"] == "=mlx5_10:1"


def test_bonded_rails_are_preferred_to_one_small_port(root, show):
    machine = Machine(root)
    machine.card("mlx5_0", 0, 25, "Ethernet", slot=5)
    for rail in range(4):
        machine.gpu(rail)
        machine.card(f"mlx5_bond_{rail}", rail, 200, "Ethernet")
    assert chosen(show()) == [f"mlx5_bond_{rail}:1" for rail in range(4)]


def test_one_faster_port_does_not_replace_eight_rails(root, show):
    eight_rails(root).card("mlx5_0", 0, 400, slot=5)
    assert chosen(show()) == RAILS


def test_the_jobs_fabric_decides_the_kind_of_port(root, show):
    eight_rails(root).card("mlx5_0", 0, 100, "Ethernet", slot=5)
    assert set(chosen(show("--fabric", "roce"))) == {"mlx5_0:1"}
    assert (
        show("--fabric", "infiniband")["ranks"][1]["environment"].items()
        >= {"NCCL_NET": "IB", "UCX_TLS": "^tcp", "UCX_NET_DEVICES": "mlx5_5:1"}.items()
    )
    assert show("--fabric", "tcp")["ranks"][0]["environment"]["NCCL_NET"] == "Socket"
    assert show("--fabric", "none")["ranks"][0]["environment"] == {}


@pytest.mark.parametrize(("name", "link"), [("hfi1_0", "InfiniBand"), ("rdmap16s27", "Unknown")])
def test_on_a_fabric_that_it_does_not_know_it_sets_nothing(root, show, name, link):
    Machine(root).card(name, 0, 100, link)
    [rank] = show()["ranks"]
    assert (rank["device"], rank["environment"]) == (None, {})
    assert f"does not know {name}" in rank["reason"]


@pytest.mark.parametrize(
    "name",
    ["rate", "numa_node", "local_cpulist", "device", "thread_siblings_list", "state", "ports"],
)
def test_files_that_are_missing_or_unreadable_are_no_error(root, show, name):
    eight_rails(root)
    for number, path in enumerate(sorted((root / "devices").rglob(name))):
        shutil.rmtree(path) if name == "ports" else path.unlink()
        if number % 2:
            path.mkdir()
    assert set(chosen(show())) == ({None} if name in ("state", "ports") else set(RAILS))


def test_a_machine_with_nothing_says_so(root, workspace):
    root.mkdir()
    assert "no InfiniBand or RoCE port" in workspace.run("sgang", "fabric", "--sysfs", root).out
