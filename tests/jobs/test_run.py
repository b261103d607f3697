"""`mpicoll run`: a program sees what it sees under `python`, and gets mpicoll's collectives."""

import json
import os
import sys
import sysconfig
from pathlib import Path
from textwrap import dedent

import pytest

from mpicoll.commands.run import environment
from tests.harness import jobs

RUN = ["-m", "mpicoll", "run"]
UNSET = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"])
SELF_PORTRAIT = """
    import __main__, atexit, pickle, sys
    class Mine: pass
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine()))), sys.argv))
    print(sys.argv, sys.path, __file__, __package__, __spec__ and __spec__.name)
    print(sorted(globals()), vars(__main__) is globals(), "numpy" in sys.modules)
    sys.exit(7)
"""


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(dedent(text))
    return path


def python(*arguments, cwd=jobs.ROOT, **variables):
    env = os.environ | {"PYTHONPATH": jobs.ROOT} | variables
    return jobs.run([sys.executable, *arguments], env=env, cwd=cwd, timeout=120)


@pytest.mark.parametrize("program", [["app/__main__.py"], ["-m", "app"], ["app"]], ids=" ".join)
def test_the_program_sees_what_python_shows_it(tmp_path, program):
    write(tmp_path / "app" / "__main__.py", SELF_PORTRAIT)
    words = [*program, "-n", "--profile", "a b", "--", "-h"]
    ours, theirs = python(*RUN, *words, cwd=tmp_path), python(*words, cwd=tmp_path)
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, theirs.stdout, "")


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["absent.py"], 2, "can't open file"),
        (["-m", "absent"], 1, "No module named absent"),
        (["--profile-json", "absent/x.json", "a.py"], 2, "is missing or cannot be written"),
    ],
)
def test_wrong_usage_is_named(tmp_path, words, status, text):
    job = python(*RUN, *words, cwd=tmp_path)
    assert (job.returncode, text in job.stderr, "Traceback" in job.stderr) == (status, True, False)


def test_ranks_get_input_variables_threads_and_the_collectives(tmp_path):
    script = """
        import atexit, os, sys
        say = lambda *words: rank or print(*words)
        atexit.register(lambda: say("last", MPI.COMM_WORLD.allreduce(1)))
        import numpy as np, mpi4py
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        from mpi4py import MPI
        from mpi4py.util import pkl5
        comm = MPI.COMM_WORLD
        MPI.Init_thread(MPI.THREAD_FUNNELED)
        rank = comm.rank
        import mpicoll
        from mpicoll.conformance import inputs, oracle

        names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE OMP_NUM_THREADS"
        share = max(len(os.sched_getaffinity(0)) // 3, 1)
        assert [int(os.environ[name]) for name in names.split()][:4] == [rank, 3, rank, 3]
        assert share <= int(os.environ["OMP_NUM_THREADS"]) <= len(os.sched_getaffinity(0))
        assert len(set(comm.allgather((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])))) == 1
        assert comm.bcast(sys.stdin.readline() if rank == 0 else None) == "some input\\n"

        # Each rank reaches the communicator in a way of its own.
        own = [comm, MPI.Comm.f2py(comm.py2f()), pkl5.Intracomm(comm)][rank]
        everyone = [inputs.values((3000,), "f4", each) for each in range(3)]
        MPI.Comm.Allreduce(own, everyone[rank], out := np.empty(3000, "f4"))
        assert out.tobytes() == oracle.reduced(everyone).tobytes()
        assert type(comm) is MPI.Intracomm and mpicoll.init().allreduce(1) == 3
        comm.Iallreduce(MPI.IN_PLACE, count := np.ones(1)).Wait()
        assert count[0] == 3
        try:
            own.Bcast(out[rank:])
        except mpicoll.MismatchError:
            say("mismatch")
    """
    write(tmp_path / "a.py", script)
    shell = 'echo some input | "$@"'
    command = ["sh", "-c", shell, "sh", sys.executable, *RUN, "-n", 3, "a.py"]
    job = jobs.run(command, env=os.environ | {"PYTHONPATH": jobs.ROOT} | UNSET, cwd=tmp_path)
    assert (job.returncode, job.stdout) == (0, "mismatch\nlast 3\n"), job.stderr


@pytest.mark.parametrize("before", ["", "from mpi4py import MPI"], ids=["unstarted", "started"])
def test_an_uncaught_exception_ends_the_job(run_ranks, tmp_path, before):
    script = f"""
        import os
        {before}
        assert os.environ["RANK"] == "0", "gone wrong"
        from mpi4py import MPI
        MPI.COMM_WORLD.recv()
    """
    job = run_ranks(2, *RUN, "--profile", write(tmp_path / "a.py", script))
    assert job.returncode != 0
    assert "AssertionError: gone wrong" in job.stderr


@pytest.mark.slow
def test_a_timeout_holds_only_if_it_is_set(run_ranks, tmp_path):
    script = """
        import time, mpicoll
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        if mpicoll.get_comm(1).timeout is not None:
            mpicoll.get_comm(1).timeout /= 100
            time.sleep(60 * MPI.COMM_WORLD.rank)
            MPI.COMM_WORLD.Barrier()
    """
    path = write(tmp_path / "a.py", script)
    assert run_ranks(2, *RUN, path, env={"MPICOLL_TIMEOUT": None}).returncode == 0
    assert "CollectiveTimeoutError" in run_ranks(2, *RUN, path, env={"MPICOLL_TIMEOUT": 50}).stderr


@pytest.mark.parametrize("ending", ["", pytest.param("MPI.Finalize()", marks=pytest.mark.slow)])
def test_the_profile_names_the_late_rank_and_what_went_to_mpi(run_ranks, tmp_path, ending):
    script = f"""
        import time, numpy as np, mpicoll
        from mpi4py import MPI
        comm, x = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank), np.zeros(100)
        ring, pair = mpicoll.init(), MPI.DOUBLE.Create_contiguous(2).Commit()
        comm.Barrier()
        for _ in range(3):
            time.sleep(0.6 * (ring.rank == 2))  # Longer than a busy host holds up another rank.
            comm.Allreduce(MPI.IN_PLACE, x)
            comm.Bcast([x, pair])
        time.sleep(1.5 * (ring.rank == 1))
        ring.allgather(x)
        ring.allgather(x, async_op=True).wait()
        comm.Ibcast(x).Wait()
        {ending}
    """
    script, path = write(tmp_path / "a.py", script), tmp_path / "profile.json"
    job = run_ranks(3, *RUN, "--profile", "--profile-json", path, script)
    assert job.returncode == 0, job.stderr
    profile = json.loads(path.read_text())
    rows = {row["call"]: row for row in profile["calls"]}
    found = {name: (row["count"], row["bytes"]) for name, row in rows.items()}
    expected = {"Allreduce": (3, 2400), "allgather": (2, 1600), "Ibcast": (1, 800)}
    assert found == expected | {"Barrier": (1, 0)}
    assert (rows["Allreduce"]["late_rank"], rows["allgather"]["late_rank"]) == (2, 1)
    assert 0 < rows["Allreduce"]["waiting_seconds"] <= rows["Allreduce"]["seconds"]
    [left] = profile["left_to_mpi"]
    assert (left["call"], left["count"], "derived" in left["reason"]) == ("Bcast", 3, True)
    assert job.stderr.count("mpicoll profile of 3 ranks") == 1
    assert left["reason"] in job.stderr


@pytest.mark.slow
def test_pytorch_finds_its_ranks_under_mpiexec(run_ranks, tmp_path):
    pytest.importorskip("torch")
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(x := torch.tensor(dist.get_rank() + 1))
        assert x == 3
        dist.destroy_process_group()
    """
    job = run_ranks(2, *RUN, write(tmp_path / "a.py", script), timeout=180)
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize(
    ("given", "threads"),
    [({}, "4"), ({"OMP_NUM_THREADS": "9"}, "9"), ({"MKL_NUM_THREADS": "9"}, None)],
)
def test_variables_under_srun(monkeypatch, given, threads):
    slurm = {"PROCID": "9", "STEP_NUM_TASKS": "11", "LOCALID": "1", "NODEID": "2"}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()}
    variables |= {"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "ROLE_NAME": "mine", **given}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(13)))
    environment.describe_job()
    environment.share_threads()
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "ROLE_NAME", "MASTER_ADDR"]
    assert [variables.get(name) for name in names] == ["9", "11", "1", "3", "mine", None]
    assert variables.get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(("name", "needs"), [("petsc4py", "numpy"), ("h5py", "mpi4py>=3.1")])
def test_a_library_that_keeps_the_gil_holds_up_no_collective(run_ranks, tmp_path, name, needs):
    lines = f"Name: {name}\nVersion: 3\nRequires-Dist: {needs}\n"
    write(tmp_path / f"{name}-3.dist-info" / "METADATA", lines)
    script = """
        import ctypes, numpy as np
        from mpi4py import MPI
        comm, library = MPI.COMM_WORLD, ctypes.PyDLL(MPI.__file__)  # Its calls keep the GIL.
        own = comm.Dup()
        for step in range(5):
            request = comm.Iallreduce(np.arange(3.0) + comm.rank + step, total := np.empty(3))
            if comm.rank:
                request.Wait()
            library.MPI_Barrier(ctypes.c_void_p(own.handle))
            request.Wait()
            assert total.tolist() == [2 * (i + step) + 1 for i in range(3)]
    """
    job = run_ranks(2, *RUN, write(tmp_path / "a.py", script))
    assert job.returncode == 0, job.stderr


EXTENSION = """
    #include <Python.h>
    #include <mpi.h>
    static PyObject *meet(PyObject *, PyObject *handle) {
        MPI_Barrier(MPI_Comm_f2c(PyLong_AsLong(handle)));
        Py_RETURN_NONE;
    }
    static PyMethodDef methods[] = {{"meet", meet, METH_O}, {}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "solver", nullptr, -1, methods};
    PyMODINIT_FUNC PyInit_solver() { return PyModule_Create(&module); }
"""


@pytest.fixture
def solver(tmp_path):
    prefix, source = Path(sys.prefix), write(tmp_path / "solver.cpp", EXTENSION)
    if not (prefix / "include" / "mpi.h").exists():
        pytest.skip("the environment has no header for its MPI library")
    found = sorted(prefix.glob("lib/libmpi.so.*"))
    folders = f"-I{sysconfig.get_path('include')}", f"-I{prefix / 'include'}"
    flags = "-shared", "-fPIC", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", *folders
    built = jobs.run(["c++", *flags, source, found[0], "-o", tmp_path / "solver.so"])
    assert built.returncode == 0, built.stderr


@pytest.mark.parametrize("holders", [[0, 1, 2], [1]])
def test_an_extension_that_is_imported_late_holds_up_no_collective(
    run_ranks, tmp_path, solver, holders
):
    script = f"""
        import numpy as np
        from mpi4py import MPI
        comm, own, holders = MPI.COMM_WORLD, MPI.COMM_WORLD.Dup(), {holders}
        comm.Barrier()
        for step in range(8):
            if step == 4 and comm.rank in holders:
                import solver
            if step >= 4 and comm.rank == 0:  # It comes only once rank 1 has made its calls.
                own.recv(source=1)
            xs = [np.arange(n) + comm.rank + step for n in (3.0, 50_000.0)]
            requests = [comm.Iallreduce(MPI.IN_PLACE, x) for x in xs]
            if step >= 4 and comm.rank == 1:
                own.send(None, 0)
            else:
                MPI.Request.Waitall(requests)
            solver.meet(own.py2f()) if step >= 4 and len(holders) == 3 else own.Barrier()
            MPI.Request.Waitall(requests)
            assert all((x == 3 * (np.arange(len(x)) + step + 1)).all() for x in xs)
        assert comm.allreduce(comm.rank) == 3
    """
    job = run_ranks(3, *RUN, write(tmp_path / "a.py", script))
    assert job.returncode == 0, job.stderr


def test_ranks_without_the_extension_hear_of_it_before_it_keeps_the_gil(
    run_ranks, tmp_path, solver
):
    script = """
        import ctypes, numpy as np, mpicoll
        from mpi4py import MPI
        comm, own = MPI.COMM_WORLD, MPI.COMM_WORLD.Dup()
        comm.Barrier()
        xs = [np.arange(50_000.0) + comm.rank + step for step in range(2)]
        earlier = comm.Iallreduce(MPI.IN_PLACE, xs[0])
        if comm.rank == 0:
            import solver
        try:
            (comm.Ibcast(np.ones(3)) if comm.rank else comm.Ibarrier()).Wait()
        except mpicoll.MismatchError:
            print("mismatch")
        later = comm.Iallreduce(MPI.IN_PLACE, xs[1])
        earlier.Wait()
        if comm.rank:
            later.Wait()
            ctypes.CDLL(MPI.__file__).MPI_Barrier(ctypes.c_void_p(own.handle))
        else:
            solver.meet(own.py2f())
        later.Wait()
        assert [x[7] for x in xs] == [15, 17]
    """
    job = run_ranks(2, *RUN, write(tmp_path / "a.py", script))
    assert job.returncode == 0 and job.stdout.count("mismatch") == 2, job.stderr


def test_the_programs_own_extension_holds_up_no_collective(run_ranks, tmp_path, solver):
    script = """
        import numpy as np
        from mpi4py import MPI
        world, own = MPI.COMM_WORLD, MPI.COMM_WORLD.Dup()
        for holders in ([1], [0, 1, 2]):
            if world.rank in holders:
                import solver
            for has_ring in (False, True):
                comm = world.Dup()
                (comm if has_ring else world).Barrier()
                for step in range(4):
                    x, totals = np.arange(50_000.0) + comm.rank + step, np.empty((2, 50_000))
                    requests = [comm.Iallreduce(x, total) for total in totals]
                    both = np.ones(1, "i")
                    requests.append(comm.Iallreduce(MPI.IN_PLACE, both, MPI.LAND))
                    if comm.rank != 1:
                        MPI.Request.Waitall(requests)
                    solver.meet(own.py2f()) if len(holders) == 3 else own.Barrier()
                    MPI.Request.Waitall(requests)
                    assert both[0] == 1 and (totals == 3 * (np.arange(50_000) + step + 1)).all()
                assert comm.allreduce(comm.rank) == 3
                comm.Free()
        own.Ibcast(x).Wait()
        MPI.Finalize()
    """
    job = run_ranks(3, *RUN, "--profile", write(tmp_path / "a.py", script))
    assert job.returncode == 0 and "an extension that calls MPI is loaded" in job.stderr, job.stderr


def test_every_wait_and_test_ends_collectives_and_waits_for_no_more_than_it_must(
    run_ranks, tmp_path
):
    script = """
        import itertools, numpy as np, pytest, mpicoll
        from mpi4py import MPI
        comm, other, R = MPI.COMM_WORLD, MPI.COMM_WORLD.Dup(), MPI.Request
        rank, names = comm.rank, "Waitany Waitsome Testany Testsome".split()
        names += map(str.lower, names[:])
        comm.Barrier(), other.Barrier()

        def until_ended(request, name, requests):
            while request:
                getattr(R, name)(requests)

        for name, length in itertools.product(names, [3, 3, 30_000]):
            x, y = np.arange(length) + rank, np.arange(length) * rank
            # Rank 1 makes each call only when rank 0 has seen the one before it end.
            if rank == 0:
                first, second = comm.Iallreduce(MPI.IN_PLACE, x), other.Iallreduce(MPI.IN_PLACE, y)
                early, last = comm.irecv(source=1, tag=1), comm.irecv(source=1, tag=2)
                until_ended(early, name, [first, second, early])
                comm.send(None, 1)
                until_ended(second, name, [first, second])
                comm.send(None, 1)
                until_ended(first, name, [last, first])
                comm.send(None, 1)
                last.wait()
            else:
                comm.send(None, 0, 1)
                comm.recv()
                until_ended(second := other.Iallreduce(MPI.IN_PLACE, y), name, [second])
                comm.recv()
                first = comm.Iallreduce(MPI.IN_PLACE, x)
                while not first.Get_status():
                    pass
                assert first.test() == (True, None)
                comm.recv()
                comm.send(None, 0, 2)
            assert (x == 2 * np.arange(length) + 1).all() and (y == np.arange(length)).all()
        for name in [*names, "Waitall", "waitall", "Testall", "testall"]:
            with pytest.raises(mpicoll.MismatchError, match="Bcast"):
                until_ended(wrong := comm.Ibcast(np.ones(2 + rank)), name, [R(), wrong])
    """
    job = run_ranks(2, *RUN, write(tmp_path / "a.py", script))
    assert job.returncode == 0, job.stderr
