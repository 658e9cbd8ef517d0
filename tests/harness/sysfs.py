"""Copies of /sys, laid out as the kernel does, for machines that are not here."""

from pathlib import Path


class Machine:
    """Two NUMA nodes of 16 cores, whose second threads are numbered from 32."""

    def __init__(self, root: Path) -> None:
        self.root = root
        for cpu in range(64):
            self.write(
                f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list",
                f"{cpu % 32},{cpu % 32 + 32}",
            )

    def write(self, name: str | Path, text: str) -> None:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")

    def link(self, name: str | Path, target: Path) -> None:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).symlink_to(target)

    def pci(self, switch: int, slot: int, vendor: str, kind: str, function: int = 0) -> Path:
        """Switches 0 to 3 hang from the first NUMA node, and the rest from the second."""
        bus, numa = 0x10 + 0x18 * switch, switch // 4
        name = f"0000:{bus + 3 + slot:02x}:00.{function}"
        above = f"pci0000:{bus:02x}/0000:{bus:02x}:01.0"
        above += f"/0000:{bus + 1:02x}:00.0/0000:{bus + 2:02x}:{slot:02x}.0"
        device = self.root / "devices" / above / name
        near = f"{16 * numa}-{16 * numa + 15},{16 * numa + 32}-{16 * numa + 47}"
        for attribute, text in {
            "vendor": vendor,
            "class": kind,
            "numa_node": str(numa),
            "local_cpulist": near,
        }.items():
            self.write(device / attribute, text)
        self.link(f"bus/pci/devices/{name}", device)
        return device

    def gpu(self, switch: int, slot: int = 0) -> None:
        self.pci(switch, slot, "0x10de", "0x030200")

    def card(
        self,
        name: str,
        switch: int,
        gbps: int = 200,
        link: str = "InfiniBand",
        up: tuple[bool, ...] = (True,),
        slot: int = 4,
    ) -> None:
        device = self.pci(switch, slot, "0x15b3", "0x020700")
        card = device / "infiniband" / name
        self.link(card / "device", device)
        self.link(f"class/infiniband/{name}", card)
        for number, active in enumerate(up, 1):
            self.write(card / f"ports/{number}/state", "4: ACTIVE" if active else "1: DOWN")
            self.write(card / f"ports/{number}/rate", f"{gbps} Gb/sec (4X HDR)")
            self.write(card / f"ports/{number}/link_layer", link)


def eight_rails(root: Path, down: int | None = None) -> Machine:
    """A GPU and a port under each of eight switches, and a switch of NVIDIA's that is no GPU."""
    machine = Machine(root)
    machine.pci(0, 9, "0x10de", "0x068000")
    for rail in range(8):
        machine.gpu(rail)
        machine.card(f"mlx5_{rail + 4}", rail, up=(rail != down,))
    return machine
