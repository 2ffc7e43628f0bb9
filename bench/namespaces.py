"""Makes hosts of network namespaces, joined by veth pairs and a bridge. Needs root.

Each namespace belongs to a process that ends with this one, so nothing is left behind, and the
machine's own network is never touched.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

INTERFACE = "eth0"
_SUBNET = "10.77.0"
_SWITCH = 254


def why_unavailable() -> str:
    """Empty if hosts can be made here."""
    if missing := [name for name in ("ip", "nsenter", "unshare") if not shutil.which(name)]:
        return f"not installed: {', '.join(missing)}"
    script = "ip link add name one type veth peer name two && ip link add name hub type bridge"
    trial = subprocess.run(
        ["unshare", "--net", "--uts", "sh", "-c", script], capture_output=True, text=True
    )
    return f"network namespaces are not allowed: {trial.stderr.strip()}" if trial.returncode else ""


class Host:
    """Its name is its address, which every program can therefore resolve."""

    def __init__(self, number: int, stack: contextlib.ExitStack) -> None:
        self.address = f"{_SUBNET}.{number}"
        script = f"hostname {self.address} && ip link set lo up && echo ready && exec cat"
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        stack.enter_context(holder)
        stack.callback(holder.kill)
        if holder.stdout is None or not holder.stdout.readline():
            raise RuntimeError("cannot make a network namespace")
        self.pid = holder.pid
        #: Put it before a command to run that on this host.
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--uts"]

    def run(self, script: str) -> str:
        return subprocess.check_output([*self.prefix, "sh", "-ec", script], text=True)

    def enter(self) -> None:
        """Moves the calling thread, and those that it starts later, to this host."""
        for kind in ("net", "uts"):
            with Path(f"/proc/{self.pid}/ns/{kind}").open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), "setns")
        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE

    def bytes_sent(self) -> int:
        (link,) = json.loads(self.run(f"ip -json -statistics link show {INTERFACE}"))
        return int(link["stats64"]["tx"]["bytes"])

    def limit_rate(self, rate: str) -> None:
        self.run(f"tc qdisc replace dev {INTERFACE} root tbf rate {rate} burst 256kb latency 50ms")

    def unplug(self) -> None:
        self.run(f"ip link set {INTERFACE} down")


class Network:
    def __init__(self, count: int, stack: contextlib.ExitStack) -> None:
        self.switch = Host(_SWITCH, stack)
        self.switch.run(
            f"ip link add name hub type bridge; ip address add {self.switch.address}/24 dev hub;"
            "ip link set hub up"
        )
        self.hosts = [Host(number + 1, stack) for number in range(count)]
        for number, host in enumerate(self.hosts):
            self.switch.run(
                f"ip link add name port{number} type veth peer name {INTERFACE} netns {host.pid};"
                f"ip link set port{number} master hub up"
            )
            host.run(
                f"ip address add {host.address}/24 dev {INTERFACE}; ip link set {INTERFACE} up"
            )
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def mpirun(self, layout: Sequence[int]) -> list[str]:
        """Open MPI's launch line for ranks on those hosts, with a stand-in for ssh."""
        agent = self._folder / "agent"
        cases = "".join(f"{host.address}) pid={host.pid};; " for host in self.hosts)
        agent.write_text(
            f"#!/bin/sh\ncase $1 in {cases}esac\nshift\n"
            'exec nsenter --target="$pid" --net --uts sh -c "$*"\n'
        )
        agent.chmod(0o700)
        hostfile = self._folder / "hostfile"
        hostfile.write_text("".join(f"{self.hosts[host].address}\n" for host in layout))
        return [
            *self.switch.prefix,
            *("mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none", "-n", str(len(layout))),
            *("--hostfile", str(hostfile), "--mca", "rmaps", "seq"),
            *("--mca", "plm_rsh_agent", str(agent), "--mca", "plm_rsh_no_tree_spawn", "1"),
            *("--mca", "oob_tcp_if_include", f"{_SUBNET}.0/24"),
            # Each daemon takes the machine's cores for its own.
            *("--mca", "mpi_yield_when_idle", "1"),
        ]


@contextlib.contextmanager
def network_of(count: int) -> Iterator[Network]:
    with contextlib.ExitStack() as stack:
        yield Network(count, stack)
