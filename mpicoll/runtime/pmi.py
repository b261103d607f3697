"""What mpiexec is to MPI, for ranks that something else has started. A program of its own.

It speaks version 1 of the process management interface, PMI. It cannot be a thread of a rank:
MPI_Finalize asks too, while it holds the GIL or after the interpreter has gone.

Each rank connects twice, and begins with a line of JSON. One connection goes to MPI. The other is
its lifeline, on which it hears that all ranks are there, and later perhaps why the job ends.
"""

import asyncio
import hmac
import json
import os
import resource
import socket
import sys
from contextlib import suppress
from itertools import groupby

_FIRST_TIME = 60.0
"""Seconds in which rank 0, which starts this program, has connected unless it died."""
_LAST_WORDS_TIME = 5.0
"""Seconds after a failure for which MPI is still answered, so that ranks end by their lifelines."""
_CONSTANT_ANSWERS = {
    "init": "response_to_init pmi_version=1 pmi_subversion=1",
    "get_maxes": "maxes kvsname_max=256 keylen_max=64 vallen_max=1024",
    "get_appnum": "appnum appnum=0",
    "finalize": "finalize_ack",
}


class ProcessManager:
    """Serves the `size` ranks that know `secret`, until they have ended or one has failed."""

    def __init__(self, size: int, secret: str) -> None:
        self._size, self._secret = size, secret
        self._name = f"kvs_{os.urandom(8).hex()}"
        self._values: dict[str, str] = {}
        self._hosts: dict[int, tuple[str, str]] = {}
        self._lifelines: set[asyncio.StreamWriter] = set()
        self._finalized: set[int] = set()
        self._barrier = asyncio.Barrier(size)
        self._connections = 0
        self._failure = ""
        self._over = asyncio.Event()

    async def serve(self, listener: socket.socket) -> None:
        self._server = await asyncio.start_server(self._admit, sock=listener, backlog=4096)
        await asyncio.wait([over := asyncio.create_task(self._over.wait())], timeout=_FIRST_TIME)
        if self._connections:
            await over
        os._exit(0)

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            secret, role, rank, size, host = json.loads(await reader.readline())
            if not hmac.compare_digest(secret, self._secret):
                raise ValueError
        except (OSError, TypeError, ValueError):
            return writer.close()
        writer.write(b"\n")
        self._connections += 1
        if self._connections == 2 * self._size:
            self._server.close()
        if role == "mpi":
            with suppress(OSError):
                while line := await reader.readline():
                    writer.write(f"cmd={await self._answer(rank, line.decode())} \n".encode())
            writer.close()
        else:
            self._enrol(rank, size, tuple(host), writer)
            with suppress(OSError):
                await reader.read()
            self._dismiss(rank, writer)

    def _enrol(
        self, rank: int, size: int, host: tuple[str, str], lifeline: asyncio.StreamWriter
    ) -> None:
        if size != self._size:
            self._fail(f"rank 0 has world_size={self._size}, but rank {rank} has {size}")
        elif rank in self._hosts or not 0 <= rank < size:
            self._fail(f"a process too many has rank={rank}, with world_size={size}")
        self._lifelines.add(lifeline)  # One that is refused has still to connect for MPI.
        if self._failure:
            return lifeline.write(f"{self._failure}\n".encode())
        self._hosts[rank] = host
        if len(self._hosts) == size:
            self._values["PMI_process_mapping"] = _mapping([self._hosts[r] for r in range(size)])
            self._tell_all("")

    def _dismiss(self, rank: int, lifeline: asyncio.StreamWriter) -> None:
        if rank not in self._finalized and not self._failure:
            self._server.close()  # Restarted ranks must not find it.
            self._fail(f"{self._who(rank)} died")
        self._lifelines.remove(lifeline)
        if not self._lifelines:
            self._over.set()

    async def _answer(self, rank: int, line: str) -> str:
        request = dict(word.partition("=")[::2] for word in line.split())
        match command := request.get("cmd", ""):
            case "get_my_kvsname":
                return f"my_kvsname kvsname={self._name} rc=0"
            case "get_universe_size":
                return f"universe_size size={self._size} rc=0"
            case "put":
                self._values[request["key"]] = request["value"]
                return "put_result rc=0"
            case "get" if request["key"] in self._values:
                return f"get_result rc=0 value={self._values[request['key']]}"
            case "barrier_in":
                await self._barrier.wait()
                return "barrier_out rc=0"
            case "abort":
                self._fail(f"{self._who(rank)} ended the job")
                raise ConnectionAbortedError  # It has no answer, but the rank waits for one.
            case "finalize":
                self._finalized.add(rank)
        if command in _CONSTANT_ANSWERS:
            return f"{_CONSTANT_ANSWERS[command]} rc=0"
        return f"{command}_result rc=1 msg=not_found"

    def _who(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank][0]}" if rank in self._hosts else f"rank {rank}"

    def _fail(self, reason: str) -> None:
        if not self._failure:
            self._failure = reason
            self._tell_all(reason)
            asyncio.get_running_loop().call_later(_LAST_WORDS_TIME, self._over.set)

    def _tell_all(self, line: str) -> None:
        for lifeline in self._lifelines:
            if not lifeline.is_closing():
                lifeline.write(f"{line}\n".encode())


def _mapping(hosts: list[tuple[str, str]]) -> str:
    """Which ranks share a host, in blocks of (first host, hosts, ranks on each)."""
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
    blocks: list[list[int]] = []
    for host, ranks in groupby(hosts):
        count = len(list(ranks))
        if blocks and (sum(blocks[-1][:2]), blocks[-1][2]) == (numbers[host], count):
            blocks[-1][1] += 1
        else:
            blocks.append([numbers[host], 1, count])
    return f"(vector,{','.join('({},{},{})'.format(*block) for block in blocks)})"


if __name__ == "__main__":
    descriptor, size, secret = json.load(sys.stdin)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if os.fork() == 0:  # It outlives rank 0, whose child it must not stay.
        asyncio.run(ProcessManager(size, secret).serve(socket.socket(fileno=descriptor)))
