"""The harness's pytest options, and the choice of which tests run where."""

import pytest

from tests.harness import cores, driver
from tests.harness.rank import Rank


def layouts(text):
    """'3,2+1' is [[3], [2, 1]]: for each run, the number of ranks on each host."""
    found = [[int(count) for count in word.split("+")] for word in text.strip(", ").split(",")]
    if min(map(min, found)) < 1:
        raise ValueError(text)
    return found


def pytest_addoption(parser, pluginmanager):
    pluginmanager.register(cores)
    add = parser.getgroup("mpicoll").addoption
    add("--slow", action="store_true", help="also run the tests marked slow")
    add("--exhaustive", action="store_true", help="also those marked slow or exhaustive")
    add(
        "--ranks",
        type=layouts,
        default="1,2,3,4",
        help="rank counts for the pytest-mpi tests; 2+1 is two loopback hosts",
    )
    add("--hang-seconds", type=float, default=120, help="cut off a pytest-mpi test after this")
    add("--require-imports", action="store_true", help="fail, not skip, on a missing module")
    add("--rank-reports", help="folder for each rank's outcomes (set by the driver)")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if _is_rank(config):
        capture = config.pluginmanager.getplugin("capturemanager")
        # Capture restores the real stdout whenever it pauses, so it starts again afterwards.
        capture.stop_global_capturing()
        rank = Rank(config.option.rank_reports, config.option.hang_seconds)
        capture.start_global_capturing()
        capture.suspend_global_capture()
        config.pluginmanager.register(rank)


def pytest_itemcollected(item):
    if item.path.is_relative_to(item.config.rootpath / "tests" / "ranks"):
        item.add_marker("mpi")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    yield
    if not config.option.exhaustive:
        left_out = {"exhaustive"} if config.option.slow else {"exhaustive", "slow"}
        _deselect(config, items, lambda item: any(map(item.get_closest_marker, left_out)))
    if _is_rank(config):
        _deselect(config, items, lambda item: not item.get_closest_marker("mpi"))
        return
    sizes = [sum(hosts) for hosts in config.option.ranks]
    tests = _remove(items, lambda item: item.get_closest_marker("mpi"))
    unfit = [test for test in tests if not any(driver.runs_on(test, size) for size in sizes)]
    config.hook.pytest_deselected(items=unfit)
    items += driver.on_ranks(config, tests, config.option.ranks)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _require_imports(collector.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _require_imports(item.config, (yield))


def _require_imports(config, report):
    skipped_import = report.skipped and "could not import" in str(report.longrepr)
    if skipped_import and config.option.require_imports:
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


def _is_rank(config):
    return config.option.with_mpi or config.option.only_mpi


def _deselect(config, items, unwanted):
    config.hook.pytest_deselected(items=_remove(items, unwanted))


def _remove(items, chosen):
    removed = [item for item in items if chosen(item)]
    items[:] = [item for item in items if not chosen(item)]
    return removed
