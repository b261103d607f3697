"""Launch Python on several ranks, with a time limit."""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mpicoll.runtime import launch

ROOT = Path(__file__).resolve().parents[2]


def run_ranks(n, *python_args, timeout=60, env=None, hosts=None, cwd=ROOT):
    """Run `python *python_args` on n ranks and return the CompletedProcess, with text output.

    `env` adds to the environment (a value of None removes). `hosts=[2, 2]` spreads the ranks
    over MPICH's loopback hosts. A job that outlasts `timeout` is killed and fails the test.
    """
    mpiexec = launch.find_mpiexec()
    command = [mpiexec, *_placement(mpiexec, hosts), "-n", n, sys.executable, *python_args]
    environment = launch.launch_environment(mpiexec)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    environment.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads slow each start
    return run(command, timeout=timeout, env=environment | (env or {}), cwd=cwd)


def run(command, *, timeout=60, env=None, cwd=ROOT):
    """Like `subprocess.run`, but a timeout kills every descendant and fails the test."""
    command = [str(word) for word in command]
    # Without cached bytecode each rank would compile the package, and the tests, anew.
    settings = {**(os.environ if env is None else env), "PYTHONDONTWRITEBYTECODE": None}
    with subprocess.Popen(
        command,
        env={name: str(value) for name, value in settings.items() if value is not None},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as job:
        try:
            stdout, stderr = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as late:
            left = "".join(_kill_tree(job.pid))
            output = b"".join(filter(None, [late.stdout, late.stderr])).decode(errors="replace")
            pytest.fail(f"cut off after {timeout} s: {shlex.join(command)}\n{left}{output}")
        except BaseException:
            _kill_tree(job.pid)
            raise
    return subprocess.CompletedProcess(command, job.returncode, stdout, stderr)


def _placement(mpiexec, hosts):
    if hosts is None:
        return []
    if "HYDRA build details" not in run([mpiexec, "--version"]).stdout:
        pytest.skip("loopback hosts need MPICH")
    places = ",".join(f"127.0.0.{index}:{count}" for index, count in enumerate(hosts, start=1))
    return ["-launcher", "fork", "-hosts", places]


def _kill_tree(pid):
    """Return a line on each process, which tells a stuck launcher from a stuck or starved rank."""
    # Launchers give ranks their own process groups, so killing the launcher's would miss them.
    launcher = psutil.Process(pid)
    tree, lines = [*launcher.children(recursive=True), launcher], []
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            used = sum(process.cpu_times()[:2])
            lines.append(f"{process.name()} was {process.status()} after {used:.1f} s of CPU\n")
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return lines
