"""Run with `mpiexec -n 3 pytest`, once the plug-in is installed."""

from mpicoll.conformance.testing import Conformance


class TestDirect(Conformance):
    backend = "direct"
