"""The package as users get it: what importing does, and running outside the checkout."""

import os
import shutil
import site
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from mpicoll.runtime import launch
from tests.harness.jobs import ROOT, run

NO_MPI = os.environ | {"MPI4PY_LIBMPI": "/no/such/libmpi.so"}


def succeed(*command, **options):
    job = run(command, **{"timeout": 180, **options})
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


def test_importing_starts_no_mpi_and_loads_nothing_heavy():
    script = "import sys, mpicoll; mpicoll.ops; print(*sys.modules)"
    loaded = set(succeed(sys.executable, "-c", script, env=NO_MPI).split())
    assert "mpicoll.ops" in loaded
    assert not loaded & {"mpi4py.MPI", "numba", "llvmlite", "torch", "cupy", "jax", "paddle"}


def test_without_an_mpi_library_the_error_says_how_to_get_one():
    job = run([sys.executable, "-c", "import mpicoll; mpicoll.init()"], env=NO_MPI)
    assert "UnavailableError: no MPI library" in job.stderr.splitlines()[-1]
    assert "pip install mpich" in job.stderr.splitlines()[-1]


@pytest.mark.parametrize("words", ["info", "check -n 2"])
def test_without_an_mpi_library_commands_exit_with_3(words):
    job = run([sys.executable, "-m", "mpicoll", *words.split()], env=NO_MPI)
    (line,) = job.stderr.splitlines()
    assert job.returncode == 3
    assert "pip install mpich" in line


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of what a release is made from, so that building leaves ours clean."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(
        ROOT / "mpicoll", folder / "mpicoll", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in "setup.cfg", "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]:
        succeed(*git, *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    (built,) = folder.iterdir()
    return built


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package_and_no_other(source, wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == set(succeed("git", "ls-files", "mpicoll", cwd=source).split())


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_runs_outside_the_checkout(origin, source, wheel, tmp_path):
    # A bare environment, which borrows this one's dependencies and MPI library.
    home = tmp_path / "env"
    venv.create(home, symlinks=True)
    python, (packages,) = home / "bin" / "python", site.getsitepackages([str(home)])[:1]
    target = wheel if origin == "wheel" else f"git+{source.as_uri()}"
    env = os.environ | {"PYTHONPATH": None, "MPI4PY_LIBMPI": launch.library_path()}
    succeed(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target, env=env
    )
    Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    outside = {"cwd": tmp_path, "env": env}
    where = succeed(python, "-c", "import mpicoll; print(mpicoll.__file__)", **outside)
    assert where.startswith(packages)
    report = succeed(home / "bin" / "mpicoll", "check", "-n2", "--require=shm", **outside)
    assert "ranks 0-1 on" in report
