"""Lists the GPU tests, and runs one of them."""

import os
import tempfile
from collections.abc import Iterator

import pytest

from benchmarks.gpu_report.item import Failed, Row, Skipped

# Output is not captured, so that the log has it even after a crash. The runner has its own fault handler.
_OPTIONS = ["--quiet", "--capture=no", "--tb=short", "--disable-warnings", "-p", "no:faulthandler"]
_OPTIONS += ["-p", "no:cacheprovider", "-p", "timeout", "-p", "asyncio"]


class _Plugin:
    def __init__(self, node_id: str | None = None) -> None:
        self._node_id = node_id
        self.tests: list[pytest.Item] = []
        self.failures: list[str] = []
        self.skips: list[str] = []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # The test is picked here, because pytest's command line cannot parse every id that pytest makes.
        items[:] = [item for item in items if self._node_id in (None, item.nodeid)]
        self.tests = items

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.failures.append(f"{report.nodeid}: {report.longreprtext.splitlines()[-1]}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.failures.append(crash.message if crash else report.longreprtext)
        elif report.skipped:
            is_expected_failure = hasattr(report, "wasxfail")
            self.skips.append(f"expected to fail: {report.wasxfail}" if is_expected_failure else report.longrepr[2])

    def run_pytest(self, *arguments: str) -> None:
        # Whatever other plugins the machine has could slow the tests down, or change them.
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        exit_code = pytest.main([*_OPTIONS, f"--basetemp={tempfile.mkdtemp()}", *arguments], plugins=[self])
        if exit_code and not self.failures:
            self.failures.append(f"pytest ended with {pytest.ExitCode(exit_code).name}.")


def collect(pytest_arguments: list[str]) -> Iterator[Row]:
    plugin = _Plugin()
    plugin.run_pytest("--collect-only", "--quiet", *pytest_arguments)
    for test in plugin.tests:
        yield {"node_id": test.nodeid, "needs_whole_gpu": test.get_closest_marker("whole_gpu") is not None}
    if plugin.failures:
        raise Failed(plugin.failures[0])


def run(node_id: str) -> list[Row]:
    plugin = _Plugin(node_id)
    plugin.run_pytest(node_id.partition("::")[0])
    if plugin.failures:
        raise Failed(plugin.failures[0])
    if plugin.skips:
        raise Skipped(plugin.skips[0].removeprefix("Skipped: "))
    return []
