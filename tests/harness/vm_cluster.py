"""A Slurm cluster of virtual machines: its users, and the faults that it can have."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.cluster import ENDED
from harness.machines import GUESTS, NODES, Machine, Switch, write_initrd, write_site
from harness.workspace import Argument, Result, wait_for

# For any one thing to happen. Emulation is some twenty times slower than the host.
PATIENCE = 900
ROCE = "match ip protocol 17 0xff match ip dport 4791 0xffff"


class User:
    """An ordinary account, logged in to one machine."""

    def __init__(self, name: str, machine: Machine) -> None:
        self.name, self.machine = name, machine
        self.home = f"/nfs/{name}"

    def run(self, *argv: Argument, status: int | None = 0, stdin: str = "") -> Result:
        """Asserts the exit status, unless `status` is None."""
        login = ["setpriv", "--reuid", self.name, "--regid", self.name, "--init-groups", "env"]
        login += ["-i", "-C", self.home, f"HOME={self.home}", f"USER={self.name}", "LANG=C.UTF-8"]
        login += ["PATH=/opt/sgang/bin:/usr/bin"]
        result = self.machine.execute([*login, *map(str, argv)], stdin, PATIENCE)
        assert status in (None, result.status), (
            f"{argv} exited with {result.status}, not {status}\n{result.out}\n{result.err}"
        )
        return result

    def shell(self, script: str, status: int | None = 0) -> str:
        result = self.run("bash", "-c", script, status=status)
        return result.out + result.err

    def start(self, script: str, output: str) -> int:
        """In the background. Returns the id of its process."""
        wrapper = 'setsid bash -c "$0" >"$1" 2>&1 </dev/null & echo $!'
        return int(self.run("bash", "-c", wrapper, script, output).out)

    def write(self, name: str, text: str) -> None:
        self.run("sh", "-c", 'umask 077; cat >"$0"', name, stdin=text)

    def submit(self, name: str, **sections: Any) -> None:
        # The default is for machines that answer at once.
        restart = {"silence": "45s", "grace": "100s", **sections.pop("restart", {})}
        job = {"name": name, "restart": restart, **sections}
        self.write(f"{name}.yaml", json.dumps(job, indent=1))
        self.run("sgang", "submit", f"{name}.yaml")

    def get(self, name: str) -> Any:
        return json.loads(self.run("sgang", "get", name, "--json").out)

    def logs(self, name: str) -> str:
        return self.run("sgang", "logs", name).out

    def wait_until(self, name: str, test: Any) -> Any:
        """The job's first status that passes the test. It must not end before that."""

        def look() -> Any:
            job = self.get(name)
            if test(job):
                return job
            assert job["state"] not in ENDED, job["reason"]
            return None

        try:
            return wait_for(look, name, PATIENCE, interval=4)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.get(name)}\n{self.logs(name)[-8000:]}") from None

    def training(self, name: str) -> Any:
        """The status once all its ranks are running, and have taken a further step."""

        def running(job: Any) -> bool:
            states = {rank["state"] for rank in job["ranks"]}
            return bool(job["state"] == "Running" and states == {"Running"})

        step = self.wait_until(name, running)["step"] or 0
        return self.wait_until(name, lambda job: running(job) and (job["step"] or 0) > step)

    def ended(self, name: str) -> Any:
        return self.wait_until(name, lambda job: job["state"] in ENDED)


class VmCluster:
    def __init__(self, work: Path) -> None:
        write_site(work)
        write_initrd(work)
        self.logs = work / "logs"
        self.switch = Switch()
        self.machines = {name: Machine(name, work, self.switch) for name in GUESTS}

    def __getitem__(self, name: str) -> Machine:
        return self.machines[name]

    def close(self) -> None:
        for machine in self.machines.values():
            machine.power_off()
        self.switch.close()

    def power_on(self) -> None:
        """Boots the machines that are off, and returns when Slurm has every node."""
        off = [machine for machine in self.machines.values() if machine.qemu is None]
        for machine in off:
            machine.power_on()
        for machine in off:
            machine.shell("true")

        def all_serve() -> bool:
            # Slurm would take ten minutes to ask after a node that was only cut off.
            if down := self["login"].shell("sinfo --noheader -p main -t down --format=%N").strip():
                self["login"].execute(["scontrol", "update", f"NodeName={down}", "State=resume"])
            states = self["login"].shell("sinfo --noheader --Node -p main --format=%t").split()
            return set(states) <= {"idle", "mix", "alloc"}

        wait_for(all_serve, "the nodes", PATIENCE, interval=3)

    def clear(self) -> None:
        """Ends every job, and waits until the nodes are free."""
        self.power_on()
        login = self["login"]
        login.shell("squeue --noheader --format=%A | xargs -r scancel --signal=KILL --full || true")
        login.shell("squeue --noheader --format=%A | xargs -r scancel")
        wait_for(lambda: not login.shell("squeue --noheader"), "an empty queue", PATIENCE, 3)

    def slow_down_verbs(self, delay: str | None) -> None:
        """Delays each packet of RDMA, so that the engine leaves the host's CPUs to others."""
        script = (
            "tc qdisc replace dev eth0 root handle 1: prio bands 4; "
            f"tc qdisc replace dev eth0 parent 1:4 netem delay {delay}; "
            f"tc filter replace dev eth0 parent 1: prio 1 protocol ip u32 {ROCE} flowid 1:4"
        )
        for name in NODES:
            self[name].shell("tc qdisc del dev eth0 root 2>/dev/null || true")
            if delay:
                self[name].shell(script)

    @contextmanager
    def dropping(self, name: str, match: str = "match u32 0 0") -> Iterator[None]:
        """The machine receives no such packet. Soft-RoCE would spin on one that it cannot send."""
        self[name].shell(
            "tc qdisc add dev eth0 ingress; "
            f"tc filter add dev eth0 ingress protocol all u32 {match} action drop"
        )
        try:
            yield
        finally:
            self[name].shell("tc qdisc del dev eth0 ingress")

    @contextmanager
    def netem(self, name: str, how: str) -> Iterator[None]:
        """On all that the machine sends."""
        self[name].shell(f"tc qdisc replace dev eth0 root handle 2: netem {how}")
        try:
            yield
        finally:
            if self[name].qemu is not None:
                self[name].shell("tc qdisc del dev eth0 root")
