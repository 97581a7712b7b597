"""Finds the coverage thresholds that a project's own test commands enforce."""

import re
from collections.abc import Iterable, Iterator, Sequence

from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands.shell import Command
from crucible.analysis.toolchains.commands.tools import get_option_values, identify_tool
from crucible.utils.frozen import frozen_dataclass

_PYTHON_CONFIG_FILES = (".coveragerc", ".coveragerc.toml", "pyproject.toml", "setup.cfg", "tox.ini")
_PYTEST_CONFIG_FILES = ("pytest.ini", "pytest.toml", "pyproject.toml", "setup.cfg", "tox.ini")
_PYTHON_THRESHOLD_PATTERN = r"""fail[-_]under["',= ]+0*[1-9]"""
_REPORT_SUBCOMMANDS = ("report", "xml", "html", "json", "lcov")  # Each one applies `fail_under`.
_REPORT_OPTIONS = ("--fail-under", "--rcfile", "--data-file", "--include", "--omit", "--precision")
# With these, the threshold needs other runs' data, tests that a check omits, or a variable that it lacks.
_PARTIAL_RUN_PATTERN = re.compile(
    r"-a|--(?:cov-)?append|--splits|--num-shards|--(?:run-?)?(?:integration|network|e2e|live|online|remote-data)"
    r"|COVERAGE_(?:PROCESS_START|RCFILE)"
)
_NODE_CONFIG_FILES = (
    *("package.json", "nyc.config.js", "nyc.config.cjs", ".c8rc", ".c8rc.json"),
    *(f".nycrc{suffix}" for suffix in ("", ".json", ".yml", ".yaml")),
    *(
        f"{tool}.config.{extension}"
        for tool in ("jest", "vitest", "vite")
        for extension in ("js", "cjs", "mjs", "ts", "mts", "json")
    ),
)
_NODE_OPTION_PATTERN = (
    r"check-coverage|--100\b|--coverage\.thresholds|--coverageThreshold"
    r"|--test-coverage-(?:lines|branches|functions)"
)
_NODE_SETTING_PATTERN = (
    r"""(?:check-coverage|checkCoverage|"100")["']?: *true|coverageThreshold|\bthresholds *:"""
)


@frozen_dataclass
class PythonCoverage:
    """What a test command needs to enforce its threshold."""

    launcher: tuple[str, ...]  # `coverage run` and its options, unless pytest measures the coverage.
    pytest_options: tuple[str, ...]
    report_argvs: tuple[tuple[str, ...], ...]  # These run after the tests.

    @property
    def package_name(self) -> str:
        return "pytest-cov" if self.pytest_options else "coverage"


def split_coverage_options(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return `argv` without the options of pytest-cov, and those options in the form `--name=value`."""
    remaining: list[str] = []
    options: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        if re.match(r"--(?:no-)?cov(?:$|[-=])", word):
            options.append(word)
        elif re.fullmatch(r"--cov(?:-(?:report|config|fail-under|context))?", previous) and word[:1] != "-":
            options[-1] += f"={word}"
        else:
            remaining.append(word)
    return remaining, options


def find_python_coverage(
    repository: ProjectManifests, command: Command, leaves: Iterable[Command]
) -> PythonCoverage | None:
    """Return how the test `command` meets a threshold by itself. `leaves` are all the declared commands."""
    launcher = command.coverage_launcher if command.coverage_launcher[:1] == ("coverage",) else ()
    options = split_coverage_options(command.argv)[1] if command.argv[0] == "pytest" else []
    options = [option for option in options if not option.startswith(("--cov-report", "--cov-context"))]
    pytest_config = _read_files(repository, command, _PYTEST_CONFIG_FILES)
    addopts = " ".join(re.findall(r"(?m)^addopts *=.*(?:\n[ \t].*)*", pytest_config))
    default_options = re.findall(r"--cov\b[^\s,]*(?: \d+)?", addopts)
    config_files = [
        *get_option_values([*options, *launcher], "--cov-config", "--rcfile"),
        *_PYTHON_CONFIG_FILES,
    ]
    config = _read_files(repository, command, config_files)
    setting = "".join(re.findall(r"(?m)^ *fail_under.*", config))
    uses_plugin = command.argv[0] == "pytest" and bool(options or default_options)
    report_argvs = _find_report_argvs(command, leaves, setting) if launcher or uses_plugin else ()
    # Options can also lift a threshold that applies by default, as `--no-cov` does.
    needs_options = options and (default_options or _has_threshold([*options, setting]))
    words = (*command.argv, *launcher, *command.env)
    is_partial = any(_PARTIAL_RUN_PATTERN.fullmatch(word.partition("=")[0]) for word in words)
    is_resolved = Command((*options, *launcher, *(*argv for argv in report_argvs))).is_resolved
    if is_resolved and not is_partial and (report_argvs or needs_options):
        return PythonCoverage(launcher if report_argvs else (), tuple(options), report_argvs)
    return None


def enforces_node_coverage(repository: ProjectManifests, leaves: Iterable[Command]) -> bool:
    """Return whether one of `leaves` fails below a threshold, from its options or from a config file."""
    for leaf in leaves:
        text = " ".join((*leaf.coverage_launcher, *leaf.argv))
        if leaf.is_enforced and (
            re.search(_NODE_OPTION_PATTERN, text)
            or (
                (leaf.coverage_launcher or "--coverage" in text)
                and re.search(_NODE_SETTING_PATTERN, _read_files(repository, leaf, _NODE_CONFIG_FILES))
            )
        ):
            return True
    return False


def _find_report_argvs(
    command: Command, leaves: Iterable[Command], setting: str
) -> tuple[tuple[str, ...], ...]:
    """Return the commands that apply a threshold to the data of `command`, and of no other test run."""
    leaves = [leaf for leaf in leaves if leaf.origin[:1] == command.origin[:1]]
    tests = [leaf for leaf in leaves if (tool := identify_tool(leaf)) and tool.role == "tests"]
    combine_argvs: tuple[tuple[str, ...], ...] = ()
    for leaf in leaves:
        size = len(leaf.origin)
        if leaf.argv[0] != "coverage" or not leaf.is_enforced or leaf.origin != command.origin[:size]:
            continue
        if leaf.argv[1:2] == ("combine",):
            combine_argvs = (leaf.argv,)
        elif "".join(leaf.argv[1:2]) in _REPORT_SUBCOMMANDS and leaf.cwd == command.cwd:
            options = tuple(_select_report_options(leaf.argv))
            runs = {(test.origin, test.argv) for test in tests if test.origin[:size] == leaf.origin}
            if len(runs) == 1 and _has_threshold([*options, setting]):
                return (*combine_argvs, ("coverage", "report", *options))
    return ()


def _select_report_options(argv: Sequence[str]) -> Iterator[str]:
    for name in _REPORT_OPTIONS:
        yield from (f"{name}={value}" for value in get_option_values(argv, name))


def _has_threshold(sources: Sequence[str]) -> bool:
    """Return whether the first of `sources` that sets a threshold sets one above 0."""
    source = next((source for source in sources if re.search(r"fail[-_]under", source)), "")
    return bool(re.search(_PYTHON_THRESHOLD_PATTERN, source))


def _read_files(repository: ProjectManifests, command: Command, names: Iterable[str]) -> str:
    return "\n".join(repository.read_text(command.resolve_path(name)) for name in names)
