"""Reports each pytest and unittest result to the directory in CRUCIBLE_TEST_REPORTS, and prints nothing.

`crucible.analysis.test_results.reporter_files` reads the reports. This file runs on the project's
interpreter, so it must remain valid Python 3.7 and use only the standard library.
"""

# Importing pathlib would slow down every process.
# ruff: noqa: PTH100, PTH118, PTH120, PTH123

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_REPORTS_VARIABLE = "CRUCIBLE_TEST_REPORTS"
_SELECTION_VARIABLE = "CRUCIBLE_TEST_FILES"  # Real paths, one on each line. If set, other files need not run.
_MAX_MESSAGE_CHARACTERS = 500

# coverage.py ignores code with such a file name. Otherwise this file would lower the project's total.
getattr(sys.modules["_imp"], "_fix_co_filename", lambda *_: None)(sys._getframe().f_code, "<crucible>")


class _Report:
    """The report of one run. While it is open, nested runs, which the tests start, report nothing."""

    def __init__(self) -> None:
        self._variables = {
            name: os.environ.pop(name, "") for name in (_REPORTS_VARIABLE, _SELECTION_VARIABLE)
        }
        self.selected_paths = set(self._variables[_SELECTION_VARIABLE].splitlines())
        self._statuses: dict[tuple[str, str], str] = {}
        self._file = open(_build_report_path(self._variables[_REPORTS_VARIABLE]), "ab", buffering=0)  # noqa: SIM115
        self._encode = __import__("json.encoder").encoder.encode_basestring_ascii

    def add_result(self, path: str, name: str, status: str, message: str = "") -> None:
        self._statuses[path, name] = status
        fields = ",".join(map(self._encode, (path, name, status, message[:_MAX_MESSAGE_CHARACTERS])))
        try:  # noqa: SIM105
            self._file.write(f"[{fields}]\n".encode())
        except OSError:  # A test closed the descriptor. The remaining tests are reported as unfinished.
            pass

    def get_status(self, path: str, name: str) -> str | None:
        return self._statuses.get((path, name))

    def close(self) -> None:
        """End a run that finished normally, and so chose to omit each test that has no result."""
        for (path, name), status in list(self._statuses.items()):
            if status == "unfinished":
                self.add_result(path, name, "skipped")
        self._file.close()
        os.environ.update({name: value for name, value in self._variables.items() if value})


def _build_report_path(directory: str) -> str:
    return os.path.join(directory, f"{os.urandom(8).hex()}.jsonl")


def _is_reporting() -> bool:
    return os.access(os.environ.get(_REPORTS_VARIABLE, ""), os.W_OK)


class _PytestPlugin:
    def __init__(self, config: Any) -> None:
        self._config = config
        self._report = _Report()

    def pytest_ignore_collect(self, collection_path: Any) -> bool | None:
        path, selected_paths = os.path.realpath(collection_path), self._report.selected_paths
        is_module = path.endswith(".py") and not path.endswith("__init__.py")
        return True if selected_paths and is_module and path not in selected_paths else None

    def pytest_sessionstart(self) -> None:
        if self._report.selected_paths:  # Test proof needs the results of the files that can be imported.
            self._config.option.continue_on_collection_errors = True

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._add_result(report.nodeid, "skipped" if report.skipped else "load_error")

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items:
            self._add_result(item.nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._add_result(report.nodeid, "failed", crash.message if crash else str(report.longrepr))
        elif self._report.get_status(*self._split_id(report.nodeid)) == "failed":
            return  # A subtest failed.
        elif report.skipped or hasattr(report, "wasxfail"):
            self._add_result(report.nodeid, "skipped")
        elif report.passed and report.when == "call":
            self._add_result(report.nodeid, "passed")

    def close_report(self) -> None:
        self._report.close()

    def _add_result(self, node_id: str, status: str, message: str = "") -> None:
        self._report.add_result(*self._split_id(node_id), status, message)

    def _split_id(self, node_id: str) -> tuple[str, str]:
        path, _, name = node_id.partition("::")
        return os.path.join(str(self._config.rootpath), path), name


def _patch_pytest(module: Any) -> None:
    get_config = module.get_config
    if getattr(sys.modules["_pytest"], "version_tuple", (0,)) < (7,):
        return

    def get_config_with_plugin(*args: Any, **kwargs: Any) -> Any:
        config = get_config(*args, **kwargs)
        if _is_reporting():
            plugin = _PytestPlugin(config)
            config.pluginmanager.register(plugin, "crucible-test-reporter")
            config.add_cleanup(plugin.close_report)
        return config

    module.get_config = get_config_with_plugin


def _iterate_cases(suite: Any) -> Iterator[Any]:
    if hasattr(suite, "id"):
        yield suite
    elif hasattr(suite, "__iter__"):
        for child in suite:
            yield from _iterate_cases(child)


def _identify_case(case: Any) -> tuple[str, str]:
    """Return the file and the name of a unittest case."""
    module_name = type(case).__module__
    if module_name == "unittest.case" and hasattr(case, "test_case"):  # A subtest.
        return _identify_case(case.test_case)
    if module_name == "unittest.loader":  # A placeholder for a module that was skipped or not imported.
        relative_path = case._testMethodName.replace(".", os.sep) + ".py"
        paths = (os.path.abspath(os.path.join(root, relative_path)) for root in sys.path)
        return next(filter(os.path.isfile, paths), case._testMethodName), ""
    if module_name == "unittest.suite":  # An error in a class's or a module's fixture.
        return "", case.id()
    if module_name == "doctest":
        return os.path.abspath(case._dt_test.filename or ""), case.id()
    path = getattr(sys.modules.get(module_name), "__file__", None)
    return os.path.abspath(path) if path else module_name, case.id().replace(f"{module_name}.", "", 1)


def _is_selected(case: Any, report: _Report) -> bool:
    path, name = _identify_case(case)
    return not name or os.path.realpath(path) in report.selected_paths


def _observe_result(result: Any, report: _Report) -> Any:
    def wrap_method(name: str, status: str) -> None:
        method = getattr(result, name)

        def record_and_call(case: Any, *args: Any, **kwargs: Any) -> Any:
            error = args[-1] if args and isinstance(args[-1], tuple) else None
            key = _identify_case(case)
            if report.get_status(*key) != "failed" and (error or name != "addSubTest"):
                is_module_error = status == "failed" and not key[1]
                report.add_result(*key, "load_error" if is_module_error else status, _describe_error(error))
            return method(case, *args, **kwargs)

        setattr(result, name, record_and_call)

    wrap_method("addSuccess", "passed")
    for name in ("addFailure", "addError", "addSubTest", "addUnexpectedSuccess"):
        wrap_method(name, "failed")
    for name in ("addSkip", "addExpectedFailure"):
        wrap_method(name, "skipped")
    return result


def _describe_error(error: tuple[Any, ...] | None) -> str:
    return __import__("traceback").format_exception_only(*error[:2])[-1] if error else ""


def _patch_unittest(module: Any) -> None:
    run = module.TextTestRunner.run
    if "test" in " ".join(getattr(sys, "orig_argv", sys.argv)[1:4]) and _is_reporting():
        # Shows that a runner started, even if the process exits while it imports the tests.
        open(_build_report_path(os.environ[_REPORTS_VARIABLE]), "ab").close()

    def run_with_report(runner: Any, test: Any) -> Any:
        if not _is_reporting():
            return run(runner, test)
        report, make_result, suite_class = _Report(), runner._makeResult, sys.modules["unittest"].TestSuite
        if report.selected_paths and type(test) is suite_class:
            test = suite_class(case for case in _iterate_cases(test) if _is_selected(case, report))
        for key in map(_identify_case, _iterate_cases(test)):
            report.add_result(*key, "unfinished")
        runner._makeResult = lambda: _observe_result(make_result(), report)
        result = run(runner, test)
        del runner._makeResult
        report.close()
        return result

    module.TextTestRunner.run = run_with_report


def _patch_tox(module: Any) -> None:
    """Pass the reporter to tox's commands, whose environment tox filters."""
    initialize = module.ExecuteRequest.__init__

    def initialize_with_reporter(request: Any, *args: Any, **kwargs: Any) -> None:
        initialize(request, *args, **kwargs)
        if _is_reporting():
            env = {name: os.environ.get(name, "") for name in (_REPORTS_VARIABLE, _SELECTION_VARIABLE)}
            search_path = (os.path.dirname(__file__), request.env.get("PYTHONPATH"))
            request.env = {**request.env, **env, "PYTHONPATH": os.pathsep.join(filter(None, search_path))}

    module.ExecuteRequest.__init__ = initialize_with_reporter


class _PatchingFinder:
    """Patches each runner's module after its import, so that other processes import nothing more."""

    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        patch = self._patches.pop(name, None)
        spec = patch and sys.modules["importlib.machinery"].PathFinder.find_spec(name, path)
        if not patch or not spec:
            return None
        exec_module = spec.loader.exec_module

        def exec_and_patch(module: Any) -> None:
            exec_module(module)
            if module.__name__ == name:
                try:  # noqa: SIM105
                    patch(module)
                except AttributeError:  # An unsupported version, which runs without per-test results.
                    pass

        spec.loader.exec_module = exec_and_patch
        return spec


def install_hooks() -> None:
    patches: dict[str, Callable[[Any], None]] = {
        "_pytest.config": _patch_pytest,
        "unittest.runner": _patch_unittest,
        "tox.execute.request": _patch_tox,
    }
    sys.meta_path.insert(0, _PatchingFinder(patches))
