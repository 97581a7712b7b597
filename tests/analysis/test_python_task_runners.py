"""Detection of the checks that Hatch, PDM, Poe the Poet and taskipy run."""

import pytest

from crucible.analysis.toolchains.detect import detect_project
from tests.analysis.test_declared_checks import (
    ISOLATED,
    PYTEST,
    PYTHON_FILES,
    build_workflow,
    detect_commands,
)

HATCH = """[tool.hatch.envs.default]
dependencies = ["pytest", "freezegun"]
env-vars = {SHOP_MODE = "test"}
scripts = {test = "pytest {args:tests}", ci = ["- mypy old", "test -k fast"], lint = ["pylint shop", "lint"]}
[tool.hatch.envs.all]
extra-dependencies = ["hypothesis"]
features = ["yaml"]
[tool.hatch.envs.types]
detached = true
dependencies = ["mypy", "types-toml"]
scripts.check = "mypy {args:shop}"
"""
PDM = """[project.optional-dependencies]
yaml = ["pyyaml"]
[tool.pdm.dev-dependencies]
test = ["pytest"]
qa = ["mypy"]
docs = ["sphinx"]
[tool.pdm.scripts]
test = {cmd = ["pytest", "tests"]}
pre_verify = {shell = "pylint shop"}
verify = {composite = ["test {args}", "mypy shop {args:--strict}"]}
"""
POE = """[tool.poe.tasks]
test = "pytest ${PWD}"
types = {cmd = "mypy shop", deps = ["style"]}
style = "pylint shop"
verify = ["test", {ref = "types"}, {shell = "flake8 shop", ignore_fail = true}, "verify"]
"""
HATCH_TYPES = f"{ISOLATED} --with=mypy --with=types-toml mypy shop"
CASES = {
    "hatch_in_ci": (
        HATCH,
        ["hatch run +py=3.13 all:ci", "hatch -e types run check"],
        {"tests": f"{PYTEST} -k fast", "types": HATCH_TYPES},
    ),
    "hatch_without_ci": (
        HATCH,
        [],
        {"tests": f"{PYTEST} tests", "lint": "pylint shop", "types": HATCH_TYPES},
    ),
    "hatch_test": (
        "",
        ["hatch test --python 3.13 --cover", "hatch fmt --check"],
        {"tests": f"{PYTEST} tests"},
    ),
    "pdm": (
        PDM,
        ["pdm run -v verify"],
        {"tests": f"{PYTEST} tests", "lint": "pylint shop", "types": "mypy shop --strict"},
    ),
    "poe": (
        POE,
        ["uv run poe verify"],
        {"tests": f"{PYTEST} .", "lint": "pylint shop", "types": "mypy shop"},
    ),
    "taskipy": ("[tool.taskipy.tasks]\ntest = 'pytest tests'", [], {"tests": f"{PYTEST} tests"}),
    "wrong_types": (
        "[tool]\nhatch.envs = {default = {scripts = 1, dependencies = 1}, test = 1}\n"
        "poe.tasks = {test = 1, lint = {sequence = [1, []], env = 1}}\npdm.dev-dependencies.dev = 1",
        ["hatch run test:a", "hatch run", "poe lint", "pdm run", "pdm install -G"],
        {"tests": PYTEST},
    ),
}


@pytest.mark.parametrize(("pyproject", "steps", "expected"), CASES.values(), ids=CASES)
def test_checks_follow_tasks(environment, pyproject, steps, expected):
    files = PYTHON_FILES | {"pyproject.toml": pyproject} | build_workflow(*steps)
    assert detect_commands(environment, files) == expected


def test_hatch_environment_inherits_dependencies_and_variables(environment):
    files = {"pyproject.toml": f"[build-system]\n{HATCH}", **build_workflow("hatch run all:ci")}
    environment.commit_files(PYTHON_FILES | files)
    project = detect_project(environment.repo)
    assert project.setup.endswith("-e '.[yaml]' pytest freezegun hypothesis")
    assert project.checks["tests"].env == {"SHOP_MODE": "test"}


def test_pdm_installs_groups_of_ci(environment):
    files = {"pyproject.toml": PDM, **build_workflow("pdm install -dG qa,yaml", "pdm run pytest")}
    environment.commit_files(PYTHON_FILES | files)
    assert detect_project(environment.repo).setup.endswith("pyproject.toml --extra=yaml pytest mypy")
    packages = '[[package]]\nname = "pytest"\n[[package]]\nname = "mypy"'
    environment.commit_files({"pdm.lock": f'[metadata]\ngroups = ["default", "test", "qa"]\n{packages}'})
    setup = detect_project(environment.repo).setup
    assert setup.endswith("pdm install --frozen-lockfile --group=test --group=qa")
