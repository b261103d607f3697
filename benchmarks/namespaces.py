"""Hosts made of network namespaces: each has its own network stack, name and cores.

They are joined to each other by veth and to nothing else. Making them takes root and iproute2.
"""

import contextlib
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mpicoll.runtime import launch

INTERFACE = "veth0"
_SUBNET = "10.77.0"
_CARRIER_SECONDS = 10

# Stands in for ssh. Launchers put their options first, then the host, then a command for a shell.
_AGENT = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
case $host in
{cases}
*) echo "no such host: $host" >&2; exit 1;;
esac
exec ip netns exec "$name" unshare --uts taskset -c "$cores" sh -c "hostname $name; $*"
"""


@dataclass(frozen=True)
class Cluster:
    names: list[str]
    addresses: list[str]
    agent: Path

    def limit(self, name: str, rate: str) -> None:
        """Let host `name` send at no more than `rate`, such as 10gbit."""
        shaping = ["root", "tbf", "rate", rate, "burst", "256kb", "latency", "20ms"]
        subprocess.run(["tc", "-n", name, "qdisc", "add", "dev", INTERFACE, *shaping], check=True)

    def run(self, per_host: int, arguments: Sequence[str], timeout: float) -> str:
        """The output of `job`, which must succeed."""
        command, environment = self.job(per_host, arguments)
        return subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=timeout,
            check=True,
        ).stdout

    def job(self, per_host: int, arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """The command and environment for `python *arguments` on each host's ranks, over TCP."""
        mpiexec, ranks = launch.find_mpiexec(), per_host * len(self.addresses)
        hosts = ",".join(f"{address}:{per_host}" for address in self.addresses)
        if launch.library_name().startswith("Open MPI"):
            settings = {
                "plm_ssh_agent": self.agent,
                "pml": "ob1",
                "btl": "self,sm,tcp",
                "btl_tcp_if_include": INTERFACE,
                # It cannot tell that the hosts share cores, and would spin where it should yield.
                "mpi_yield_when_idle": int(ranks > len(os.sched_getaffinity(0))),
            }
            options = [word for item in settings.items() for word in ("--mca", *item)]
            options += ["--bind-to", "none", "--host", hosts]
        else:
            options = ["-launcher", "ssh", "-launcher-exec", self.agent, "-iface", INTERFACE]
            options += ["-hosts", hosts, "-ppn", per_host]
        environment = launch.launch_environment(mpiexec) | {
            "MPIR_CVAR_CH4_NETMOD": "ofi",
            "I_MPI_FABRICS": "shm:ofi",
            "FI_PROVIDER": "tcp",
            "FI_TCP_IFACE": INTERFACE,
        }
        if launch.library_name().startswith("Intel"):
            # Its wheel does not find its own TCP provider.
            environment.setdefault("FI_PROVIDER_PATH", str(Path(sys.prefix, "lib/libfabric")))
        command = [mpiexec, *options, "-n", ranks, sys.executable, *arguments]
        return [str(self.agent), self.addresses[0], shlex.join(map(str, command))], environment


@contextlib.contextmanager
def cluster(count: int) -> Iterator[Cluster]:
    """`count` hosts, which with all that runs on them are removed afterwards."""
    prefix = f"mpicoll-{secrets.token_hex(4)}"
    names = [f"{prefix}-{index}" for index in range(count)]
    addresses = [f"{_SUBNET}.{index + 1}" for index in range(count)]
    with contextlib.ExitStack() as made:
        # So that a polite kill also cleans up.
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        made.callback(signal.signal, signal.SIGTERM, previous)
        for name in names if count == 2 else [*names, prefix]:
            _ip(f"netns add {name}")
            made.callback(_remove, name)
        if count == 2:
            _join(names[0], names[1], INTERFACE)
        else:
            _ip(f"-n {prefix} link add switch up type bridge")
            for index, name in enumerate(names):
                _join(name, prefix, f"port{index}")
                _ip(f"-n {prefix} link set port{index} master switch up")
        for name, address in zip(names, addresses, strict=True):
            _ip(f"-n {name} address add {address}/24 dev {INTERFACE}")
            for interface in ("lo", INTERFACE):
                _ip(f"-n {name} link set {interface} addrgenmode none up")
        for name in names:
            _await_carrier(name)
        agent = Path(made.enter_context(tempfile.TemporaryDirectory()), "agent")
        cases = (
            f"{address}) name={name} cores={_cores(index, count)};;"
            for index, (name, address) in enumerate(zip(names, addresses, strict=True))
        )
        agent.write_text(_AGENT.format(cases="\n".join(cases)))
        agent.chmod(0o700)
        yield Cluster(names, addresses, agent)


def _cores(index: int, count: int) -> str:
    cores = sorted(os.sched_getaffinity(0))
    share = max(len(cores) // count, 1)
    return ",".join(str(cores[(index * share + n) % len(cores)]) for n in range(share))


def _join(name: str, other: str, other_end: str) -> None:
    _ip(f"-n {name} link add {INTERFACE} type veth peer name {other_end} netns {other}")


def _await_carrier(name: str) -> None:
    """The kernel takes up to a second to report a link as up, and MPI_Init fails before that."""
    deadline = time.monotonic() + _CARRIER_SECONDS
    while "state UP" not in _ip(f"-n {name} link show {INTERFACE}"):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{INTERFACE} of {name} is not up after {_CARRIER_SECONDS} s")
        time.sleep(0.05)


def _remove(name: str) -> None:
    for pid in _ip(f"netns pids {name}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    _ip(f"netns delete {name}")


def _ip(words: str) -> str:
    command = ["ip", *words.split()]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
