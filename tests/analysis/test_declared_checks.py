"""Detection of the checks that a project's CI, task runners and hooks declare."""

import json
import shlex
import subprocess

import pytest
import yaml

from crucible.analysis.toolchains.detect import (
    detect_checks,
    detect_project,
    detect_setup_inputs,
)
from crucible.analysis.toolchains.python_environments import build_isolated_launcher
from crucible.utils.globs import filter_matching_paths
from tests.support.trees import add_submodule, add_worktree, run_check_command

PYTHON_FILES = {"tests/test_a.py": "def test_a(): pass\n", "shop/__init__.py": "", "pyproject.toml": ""}
PYTEST = "python3 -m pytest"
ISOLATED = "env UV_COMPILE_BYTECODE=0 uv run --isolated --no-project"


def build_workflow(*steps, on="pull_request", file="ci.yml", name="test", **job):
    steps = [{"run": step} if isinstance(step, str) else step for step in steps]
    workflow = {"on": on, "jobs": {name: {"runs-on": "ubuntu-latest", "steps": steps, **job}}}
    return {f".github/workflows/{file}": yaml.safe_dump(workflow)}


def build_package(directory=".", **fields):
    return {f"{directory}/package.json".removeprefix("./"): json.dumps(fields)}


def build_hooks(*hooks, repo="https://example.invalid/hooks", rev="v0.5.1", **settings):
    config = {"repos": [{"repo": repo, "rev": rev, "hooks": list(hooks)}], **settings}
    return {".pre-commit-config.yaml": yaml.safe_dump(config)}


def detect_commands(environment, files):
    environment.commit_files(files)
    return {name: check.command for name, check in detect_checks(environment.repo).items()}


def list_applicable_checks(environment, path):
    checks = detect_checks(environment.repo).items()
    return {name for name, check in checks if not check.paths or filter_matching_paths(check.paths, [path])}


TOX_INI = """[tox]
envlist = py{312,313}, style, docs
[testenv]
deps =
    pytest
    py{312,313}: freezegun>=1
    pypy: cffi
setenv = SHOP_MODE=test
changedir = tests
commands = coverage run -m pytest --basetemp={envtmpdir} -c {toxinidir}/tox.ini {posargs:unit}
[testenv:style]
deps = flake8==7.1.0
changedir = {toxinidir}
commands = flake8 shop
[testenv:docs]
commands = sphinx-build docs out
[testenv:types]
commands = mypy shop
"""
TOX_TOML = """[tool.tox]
env_list = ["3.13", "typing"]
[tool.tox.env_run_base]
commands = [["pytest", "-v", {replace = "posargs", default = ["tests"], extend = true}]]
[tool.tox.env.typing]
commands = [["mypy", "shop"]]
"""
NOXFILE = """import nox
open("executed", "w")
SOURCES = ["shop", "tests"]
@nox.session(python=["3.13"])
def tests(session):
    session.run("pytest", *(session.posargs or ["tests"]))
@nox.session
def lint(session):
    session.install("ruff==0.6.0")
    session.run("ruff", "check", "--fix", *SOURCES)
@nox.session(default=False)
def types(session):
    session.run("mypy", "shop")
"""

PYTHON_CASES = {
    "mypy_is_configured_and_not_run": (
        {
            "pyproject.toml": "[tool.mypy]\nstrict = true",
            "requirements.txt": "mypy",
            **build_workflow("pytest"),
        },
        {"tests": PYTEST},
    ),
    "mypy_is_configured_and_not_a_dependency": (
        {"pyproject.toml": "[tool.mypy]\nstrict = true"},
        {"tests": PYTEST},
    ),
    "mypy_is_a_dependency_without_ci": (
        {"pyproject.toml": "[tool.mypy]\nfiles = 'shop'", "requirements.txt": "mypy"},
        {"tests": PYTEST, "types": "mypy"},
    ),
    "report_and_fix_options": (
        {
            "requirements.txt": "ruff\nblack",
            **build_workflow(
                "pytest -v --cov shop --cov-report=xml --junitxml=$OUT -m 'not slow' tests 2>&1 | tee log",
                "ruff check --fix --output-format github .\nblack shop  # Formats.",
            ),
        },
        {"tests": f"{PYTEST} -m 'not slow' tests", "lint": "ruff check .", "format": "black --check shop"},
    ),
    "unenforced_steps": (
        build_workflow(
            "pytest tests",
            "mypy shop || true",
            "flake8 --exit-zero shop",
            'if [ -n "$FULL" ]; then\n  pylint shop\nfi',
            {"run": "pyright", "continue-on-error": True},
            {"run": "ty check", "if": "runner.os == 'Windows'"},
        ),
        {"tests": f"{PYTEST} tests"},
    ),
    "matrix_of_tox_environments": (
        {
            "pyproject.toml": TOX_TOML,
            **build_workflow(
                "tox -e ${{ matrix.env }}", strategy={"matrix": {"env": ["3.12", "3.13", "typing"]}}
            ),
        },
        {"tests": f"{PYTEST} tests", "types": "mypy shop"},
    ),
    "jobs_for_different_directories": (
        {
            "shop/test_b.py": "",
            **build_workflow("pytest tests"),
            **build_workflow("pytest shop", file="more.yml"),
            **build_workflow("pytest tests -W error", file="strict.yml"),
        },
        {"tests": f"{PYTEST} tests", "tests-2": f"{PYTEST} shop"},
    ),
    "composite_action_and_shell_script": (
        {
            ".github/actions/verify/action.yml": "runs:\n  steps:\n  - run: scripts/test tests",
            "scripts/test": '#!/bin/sh\nSOURCES="shop tests"\nmypy $SOURCES\npython3.13 -m pytest "$@"',
            **build_workflow({"uses": "./.github/actions/verify"}),
        },
        {"tests": f"{PYTEST} tests", "types": "mypy shop tests"},
    ),
    "tox_ini": (
        {"tox.ini": TOX_INI},
        {
            "tests": f"cd tests && {PYTEST} -c ../tox.ini unit",
            "lint": f"{ISOLATED} --with=flake8==7.1.0 flake8 shop",
        },
    ),
    "noxfile": (
        {"noxfile.py": NOXFILE},
        {"tests": f"{PYTEST} tests", "lint": f"{ISOLATED} --with=ruff==0.6.0 ruff check shop tests"},
    ),
    "makefile": (
        {
            "Makefile": "RUN ?= uv run\n"
            "test:\n\t@PYTHONPATH=lib $(RUN) pytest $(ARGS) tests\nlint:\n\t-pylint shop"
        },
        {"tests": f'env PYTHONPATH="lib:$PYTHONPATH" {PYTEST} tests'},
    ),
    "makefile_with_code_generation": (
        {"Makefile": "test: parser\n\tpytest\nparser:\n\tpython generate.py"},
        {"tests": "make test"},
    ),
    "justfile": (
        {
            "justfile": "src := 'shop'\nverify: types\n  pytest tests\n"
            "types *args:\n  mypy {{src}} {{ args }}",
            **build_workflow("just verify"),
        },
        {"tests": f"{PYTEST} tests", "types": "mypy shop"},
    ),
    "type_checker_in_tox_environment_without_project": (
        {
            "tox.ini": "[tox]\nenvlist = types\n[testenv:types]\nskip_install = true\ndeps = mypy\n"
            "commands =\n  mypy --platform=linux shop\n  mypy --platform=win32 shop"
        },
        {
            "tests": PYTEST,
            "types": f"{ISOLATED} --with=mypy mypy --platform=linux shop",
            "types-win32": f"{ISOLATED} --with=mypy mypy --platform=win32 shop",
        },
    ),
    "ignored_benchmarks": (
        build_workflow("pytest --doctest-modules --ignore benchmarks", "pytest benchmarks"),
        {"tests": f"{PYTEST} --doctest-modules --ignore benchmarks"},
    ),
    "type_checker_as_tox_factor": (
        {
            "tox.ini": "[tox]\nenvlist = py{313,314}, py{313,314}-mypy\n"
            "[testenv]\ncommands =\n  !mypy: pytest\n  mypy: mypy shop"
        },
        {"tests": PYTEST, "types": "mypy shop"},
    ),
    "nox_tags": (
        {
            "noxfile.py": NOXFILE.replace("default=False", "default=False, tags=['static']"),
            **build_workflow("nox --tags static"),
        },
        {"tests": f"{PYTEST} tests", "types": "mypy shop"},
    ),
    "static_check_with_more_paths_in_later_job": (
        {
            **build_workflow("mypy tests"),
            **build_workflow("mypy shop tests", file="more.yml"),
            **build_workflow("mypy --strict shop", file="strict.yml"),
        },
        {"tests": PYTEST, "types": "mypy tests", "types-shop": "mypy shop tests"},
    ),
    "external_pre_commit_workflow": (
        {
            **build_hooks({"id": "ruff", "pass_filenames": False}),
            **build_workflow("mypy shop"),
            **build_workflow(file="shared.yml", uses="shop/ci/.github/workflows/pre-commit.yml@v1"),
        },
        {
            "tests": PYTEST,
            "types": "mypy shop",
            "lint": f"{ISOLATED} --with=ruff==0.5.1 ruff check --force-exclude",
        },
    ),
    "django_runtests": ({"tests/runtests.py": ""}, {"tests": "python3 tests/runtests.py"}),
    "pinned_action": (
        build_workflow({"uses": "astral-sh/ruff-action@v3", "with": {"version": "0.9.1"}}),
        {"tests": PYTEST, "lint": f"{ISOLATED} --with=ruff==0.9.1 ruff check ."},
    ),
    "version_from_pre_commit": (
        {**build_hooks({"id": "ruff"}, {"id": "mypy"}), **build_workflow("ruff check shop")},
        {"tests": PYTEST, "lint": f"{ISOLATED} --with=ruff==0.5.1 ruff check shop"},
    ),
    "manual_hook_stage": (
        {
            **build_hooks(
                {"id": "mypy", "args": ["shop"], "stages": ["manual"], "pass_filenames": False},
                {"id": "ruff", "stages": ["pre-commit"]},
            ),
            **build_workflow("pre-commit run --all-files --hook-stage manual"),
        },
        {"tests": PYTEST, "types": f"{ISOLATED} --with=mypy==0.5.1 mypy shop"},
    ),
    "frozen_pre_commit_revision": (
        {
            ".pre-commit-config.yaml": "repos:\n- repo: x\n"
            "  rev: 0a1b  # frozen: 7.0.0\n  hooks: [{id: flake8}]"
        },
        {
            "tests": PYTEST,
            "lint": f"git grep --untracked -Ilz '' -- '*.py'"
            f" | xargs -0 {ISOLATED} --with=flake8==7.0.0 flake8",
        },
    ),
}


@pytest.mark.parametrize(("files", "expected"), PYTHON_CASES.values(), ids=PYTHON_CASES)
def test_python_checks_follow_declared_commands(environment, files, expected):
    assert detect_commands(environment, PYTHON_FILES | files) == expected
    assert not (environment.repo / "executed").exists()


def test_tox_dependencies_and_variables_apply(environment):
    environment.commit_files({**PYTHON_FILES, "tox.ini": TOX_INI})
    project = detect_project(environment.repo)
    *_, install_command, download_command = project.setup.split(" && ")
    assert install_command == "uv pip install --python .venv pytest 'freezegun>=1'"
    assert download_command.endswith("--isolated --no-project --with=flake8==7.1.0 true || true)")
    assert project.checks["tests"].env == {"SHOP_MODE": "test"}
    assert [check.kind for check in project.checks.values()] == ["test", "static"]


def test_poetry_lock_file_provides_linter(environment):
    files = {
        "pyproject.toml": "[tool.ruff]\nline-length = 99\n[tool.poetry.group.qa]\noptional = true\n"
        "dependencies = {ruff = '*'}",
        "poetry.lock": '[[package]]\nname = "ruff"\nversion = "0.4.2"\n[[package]]\nname = "pytest"',
    }
    assert detect_commands(environment, PYTHON_FILES | files) == {"tests": PYTEST, "lint": "ruff check ."}
    assert detect_project(environment.repo).setup.endswith("poetry install --no-interaction --with=qa")
    environment.env["PATH"] = str(environment.bin)
    assert detect_project(environment.repo).setup.endswith("pip install pytest ruff==0.4.2")


def test_lock_file_that_ci_uses_takes_precedence(environment):
    files = {"uv.lock": "version = 1", "poetry.lock": "", **build_workflow("poetry run pytest")}
    environment.commit_files(PYTHON_FILES | files)
    assert "poetry install" in detect_project(environment.repo).setup


def test_uv_installs_one_of_conflicting_groups(environment):
    files = {
        "pyproject.toml": "[dependency-groups]\ntest = []\nold = []\nnew = []\n"
        "[tool.uv]\nconflicts = [[{group = 'old'}, {group = 'new'}]]",
        "uv.lock": '[[package]]\nname = "pytest"',
        **build_workflow("uv run --group new pytest", "uv run --group old pytest"),
    }
    environment.commit_files(PYTHON_FILES | files)
    assert detect_project(environment.repo).setup == "uv sync --locked --group new --group test"


def test_hook_filters_select_files(environment):
    hook = {
        "id": "lint",
        "entry": "ruff check",
        "types": ["python"],
        "exclude": "(?x)^(\n  old/.*|\n  v\\d.py\n)$",
    }
    unused_import = "import os\n"
    files = {**build_hooks(hook, repo="local"), "old/a.py": unused_import, "v1.py": unused_import}
    command = detect_commands(environment, PYTHON_FILES | files)["lint"]
    worktree = add_worktree(environment)
    assert run_check_command(environment, worktree, command)[0] == 0
    (worktree / "néw file.py").write_text(unused_import)
    exit_code, log = run_check_command(environment, worktree, command)
    assert exit_code != 0
    assert "F401" in log.read_text()


def test_isolated_launcher_runs_with_variables_of_check(environment):
    command = shlex.join([*build_isolated_launcher([]), "python", "--version"])
    exit_code, log = run_check_command(environment, environment.repo, command, UV_OFFLINE="1")
    assert exit_code == 0, log.read_text()


def test_submodule_is_out_of_scope(environment):
    submodule_files = {"bad.py": "import os,  sys\n", "test_bad.py": "assert False", "pyproject.toml": ""}
    add_submodule(environment, environment.repo, "library", submodule_files)
    workflow = build_workflow("pytest", "ruff check .", "ruff format --check .")
    commands = detect_commands(
        environment, {**PYTHON_FILES, "tests/test_a.py": "def test_a():\n    pass\n", **workflow}
    )
    assert commands.keys() == {"tests", "lint", "format"}
    for command in commands.values():
        exit_code, log = run_check_command(environment, environment.repo, command)
        assert exit_code == 0, log.read_text()


@pytest.mark.parametrize(
    "workflow",
    [
        build_workflow({"run": "npm run test:live", "env": {"KEY": "${{ secrets.KEY }}"}}),
        build_workflow("npm run test:live", env={"KEY": "${{ secrets.KEY }}"}),
        build_workflow("npm run test:live", environment="production"),
        build_workflow("npm run test:live", name="deploy"),
        build_workflow("npm run test:live", on={"push": {"tags": ["v*"]}}),
        build_workflow("npm run test:live", on="schedule"),
        build_workflow("npm run test:token", "npm run check", "npm run lint", "npm publish"),
    ],
)
def test_steps_that_publish_or_need_secrets_are_not_selected(environment, workflow):
    scripts = {
        "test": "jest",
        "test:live": "jest live",
        "test:token": "jest --token=$API_TOKEN",
        "check": "eslint . && npm run finish",
        "finish": "sh finish.sh",
        "lint": "eslint .",
        "postlint": "npx wrangler deploy",
    }
    files = {**build_package(scripts=scripts), "finish.sh": "git push origin", **workflow}
    assert detect_commands(environment, files) == {"tests": "npm test"}


SCRIPTS = {"test": "vitest run", "check:lint": "eslint .", "build": "tsup", "test:e2e": "playwright test"}
CMAKE_LISTS = (
    'project(calc NONE)\noption(CALC_BUILD_TESTS "" OFF)\nif(CALC_BUILD_TESTS)\n  enable_testing()\n'
)
CMAKE_LISTS += "  add_test(NAME sum COMMAND sh ${CMAKE_SOURCE_DIR}/sum.sh)\nendif()\n"

OTHER_CASES = {
    "conventional_script_names": (
        build_package(scripts=SCRIPTS),
        {"tests": "npm test", "lint": "npm run check:lint"},
    ),
    "scripts_that_ci_runs": (
        {
            **build_package(scripts={**SCRIPTS, "verify": "tsc --noEmit"}),
            **build_workflow("npm ci", "npm run verify", "npm run build", "npm test", "npm run test:e2e"),
        },
        {"tests": "npm run build && npm test", "types": "npm run verify"},
    ),
    "lint_script_that_fixes_files": (
        build_package(scripts={"lint": "biome lint --write --unsafe", "format:check": "prettier --write ."}),
        {"lint": "biome lint"},
    ),
    "script_that_rewrites_formatting_and_checks_types": (
        {
            **build_package(
                scripts={"test": "jest", "validate": "prettier --write . && tsc && eslint --fix"}
            ),
            **build_workflow("npm test", "npm run validate"),
        },
        {"tests": "npm test", "types": "tsc && eslint"},
    ),
    "jobs_for_other_runtimes": (
        {
            **build_package(scripts={**SCRIPTS, "test:edge": "vitest --project edge"}),
            **build_workflow("npm run test:edge", "npm run check:lint", file="a.yml"),
            **build_workflow("npm test"),
        },
        {"tests": "npm test", "lint": "npm run check:lint"},
    ),
    "job_that_edits_project": (
        {
            **build_package(scripts=SCRIPTS),
            **build_workflow(
                "npm run build", "sed -i s/src/dist/ vitest.config.js", "npm test", file="a.yml"
            ),
            **build_workflow("npm test", "npm run check:lint"),
        },
        {"tests": "npm test", "lint": "npm run check:lint", "build": "npm run build"},
    ),
    "test_script_that_also_starts_browser": (
        build_package(scripts={"test": "npm run test:node && karma start", "test:node": "mocha"}),
        {"tests": "npm run test:node"},
    ),
    "tests_repeated_before_coverage_threshold": (
        {
            **build_package(scripts={"test": "c8 mocha", "coverage": "c8 report --check-coverage"}),
            **build_workflow("npm test"),
            **build_workflow("npm test", "npm run coverage", file="coverage.yml"),
        },
        {"tests": "npm test && npm run coverage"},
    ),
    "script_regex_that_selects_upload": (
        build_package(scripts={"test": "pnpm run /^test:/", "test:unit": "jest", "test:report": "codecov"}),
        {"tests": "npm run test:unit"},
    ),
    "workspace_filters": (
        {
            **build_package(workspaces=["*"]),
            **build_package("a", scripts={"test": "jest"}),
            **build_package("b", scripts={"test": "jest"}),
            **build_workflow("npm test --workspace a", "npm test --workspace b"),
        },
        {"tests": "npm test --workspace a", "tests-2": "npm test --workspace b"},
    ),
    "external_workflow": (
        {
            **build_package(scripts={**SCRIPTS, "verify": "tsc"}),
            **build_workflow("npm run verify"),
            **build_workflow(file="shared.yml", uses="shop/workflows/.github/workflows/ci.yml@v1"),
        },
        {"tests": "npm test", "types": "npm run verify", "lint": "npm run check:lint"},
    ),
    "scripts_passed_to_external_workflow": (
        {
            **build_package(scripts={"build": "tsup", "types": "tsc", "test": "jest"}),
            "yarn.lock": "",
            **build_workflow(
                uses="shop/ci/run.yml@v1", **{"with": {"commands": '["build", "types", "test"]'}}
            ),
        },
        {"tests": "yarn run build && yarn run types && yarn test"},
    ),
    "go": (
        {
            "go.mod": "",
            "a_test.go": "",
            **build_workflow("go vet ./...", "go test -v -short -tags=sqlite ./..."),
        },
        {"tests": "go test -short -tags=sqlite ./...", "lint": "go vet ./..."},
    ),
    "cargo": (
        {
            "Cargo.toml": "[workspace]",
            "Cargo.lock": "",
            "clippy.toml": "",
            "a/Cargo.toml": "",
            "a/lib.rs": "#[test]",
            **build_workflow("cargo test -p a --features extra", "cargo test --all-features"),
        },
        {"tests": "cargo test --locked --workspace --all-features"},
    ),
    "maven": (
        {"pom.xml": "", "core/pom.xml": "", **build_workflow("mvn verify", "mvn deploy")},
        {"tests": "mvn --batch-mode --no-transfer-progress verify"},
    ),
    "gradle": (
        {"settings.gradle.kts": "", "gradlew": "", "app/build.gradle.kts": ""},
        {"tests": "sh ./gradlew --no-daemon --console=plain test"},
    ),
    "just": ({"justfile": "test:\n  ./run\nlint:\n  ./scan"}, {"tests": "just test", "lint": "just lint"}),
    "test_scripts_of_ci": (
        {
            **dict.fromkeys(("ci/install-test-tools.sh", "tests/run.sh", "ci/report.sh"), ""),
            **build_workflow(
                *("ci/install-test-tools.sh", "make", "cd tests\n./run.sh\ncd ..\ngit diff --exit-code"),
                *("tar cf out.tar out", "ci/report.sh"),
            ),
        },
        {"tests": "make && (cd ./tests && ./run.sh) && git diff --exit-code"},
    ),
    "test_script_that_uploads": ({"test.sh": "git push", **build_workflow("make", "sh test.sh")}, {}),
    "make_target_that_uploads": ({"Makefile": "test: report\nreport:\n\ttwine upload dist/*"}, {}),
}


@pytest.mark.parametrize(("files", "expected"), OTHER_CASES.values(), ids=OTHER_CASES)
def test_other_toolchains_follow_declared_commands(environment, files, expected):
    assert detect_commands(environment, files) == expected


def test_only_script_that_ci_omits_may_fail_on_base(environment):
    environment.commit_files(build_package(scripts=SCRIPTS) | build_workflow("npm test"))
    checks = detect_checks(environment.repo)
    assert {name: check.allow_base_failure for name, check in checks.items()} == {
        "tests": False,
        "lint": True,
    }


def test_variables_that_select_packed_package_are_removed(environment):
    test_step = {"run": "npm test", "env": {"TEST_DIST": "true"}}
    workflow = build_workflow("npm install ./package.tgz", test_step, env={"TZ": "UTC"})
    environment.commit_files(build_package(scripts=SCRIPTS) | workflow)
    assert detect_checks(environment.repo)["tests"].env == {"TZ": "UTC", "CI": "true"}


def test_setup_uses_pnpm_version_and_skipped_downloads_of_ci(environment):
    workflow = build_workflow(
        {"uses": "pnpm/setup@v1", "with": {"version": 12}},
        {"run": "pnpm install", "env": {"PUPPETEER_SKIP_DOWNLOAD": "true", "NODE_ENV": "production"}},
    )
    package = build_package(scripts=SCRIPTS, devDependencies={"puppeteer": "1"})
    environment.commit_files({**package, "pnpm-lock.yaml": "lockfileVersion: '9.0'", **workflow})
    environment.env["PATH"] = str(environment.bin)
    setup = detect_project(environment.repo).setup
    assert " pnpm@12 " in setup
    assert setup.endswith("&& PUPPETEER_SKIP_DOWNLOAD=true CI=true pnpm install --frozen-lockfile")


@pytest.mark.parametrize(
    ("snapshot", "workflow", "expected"),
    [
        ("\x1b[32mok", {}, "1"),
        ("\x1b[32mok", build_workflow("npm test", env={"FORCE_COLOR": 2}), "2"),
        ("\x1b[32mok", build_workflow("npm test"), None),
        ("ok", {}, None),
    ],
)
def test_snapshots_with_ansi_escapes_enable_colors(environment, snapshot, workflow, expected):
    environment.commit_files({**build_package(scripts=SCRIPTS), "a.test.js.snap": snapshot, **workflow})
    assert detect_checks(environment.repo)["tests"].env.get("FORCE_COLOR") == expected


def test_ctest_runs_with_test_option_and_options_of_ci(environment):
    files = {
        "CMakeLists.txt": f"{CMAKE_LISTS}option(CALC_UTILS x OFF)\noption(CALC_GUI x OFF)",
        **build_workflow("cmake -DCALC_UTILS=ON", "cmake -DCALC_UTILS=ON -DCALC_GUI=ON", "ctest"),
    }
    command = detect_commands(environment, files)["tests"]
    assert " -DCALC_BUILD_TESTS=ON -DCALC_UTILS=ON && " in command
    assert command.endswith("ctest --test-dir .crucible-build --output-on-failure --no-tests=error")


def test_monorepo_checks_are_scoped_by_path(environment):
    scripts, python_files = {"test": "node --test"}, {"pyproject.toml": "", "test_a.py": "def test_a(): pass"}
    environment.commit_files(
        {
            **{f"services/api/{name}": text for name, text in python_files.items()},
            **{f"examples/demo/{name}": text for name, text in python_files.items()},
            **build_package(workspaces=["packages/*"]),
            **build_package("packages/core", name="@shop/core", scripts=scripts),
            **build_package("packages/web", name="web", scripts=scripts, dependencies={"@shop/core": "*"}),
        }
    )
    project = detect_project(environment.repo)
    assert {name: check.cwd for name, check in project.checks.items()} == {
        "tests-packages-core": "packages/core",
        "tests-packages-web": "packages/web",
        "tests-services-api": "services/api",
    }
    assert project.setup.count("npm install") == 1
    assert list_applicable_checks(environment, "services/api/a.py") == {"tests-services-api"}
    assert list_applicable_checks(environment, "packages/web/a.js") == {"tests-packages-web"}
    assert list_applicable_checks(environment, "packages/core/a.js") == {
        "tests-packages-core",
        "tests-packages-web",
    }
    assert list_applicable_checks(environment, "schema/shop.proto") == project.checks.keys()


def test_subproject_that_ci_checks_has_its_own_setup(environment):
    files = {
        **PYTHON_FILES,
        **build_package("web", scripts={"test": "jest"}, dependencies={"jest": "1"}),
        **build_package("unused", scripts={"test": "jest"}),
        "web/package-lock.json": "",
        **build_workflow("pytest", {"run": "npm ci && npm test", "working-directory": "web"}),
    }
    assert detect_commands(environment, files) == {"tests": PYTEST, "tests-web": "npm test"}
    assert detect_project(environment.repo).setup == "(cd ./web || exit 0; npm ci --no-audit --no-fund)"
    assert list_applicable_checks(environment, "shop/a.py") == {"tests"}


def test_minor_javascript_part_is_installed_only_for_front_end_changes(environment):
    modules = {f"shop/module_{index}.py": "" for index in range(12)}
    package = build_package(scripts={"test": "grunt"}, devDependencies={"grunt": "1"})
    commands = detect_commands(environment, PYTHON_FILES | modules | package)
    assert commands["tests-javascript"].startswith("npm install")
    assert detect_project(environment.repo).setup is None
    assert list_applicable_checks(environment, "shop/a.py") == {"tests-python"}


@pytest.mark.parametrize(
    ("scripts", "command", "expected"),
    [
        ({"prepare": "husky"}, None, ["package-lock.json"]),
        ({}, "npm ci --ignore-scripts", ["package-lock.json"]),
        ({"prepare": "tsc"}, None, ["package-lock.json", "index.ts"]),
        ({}, "npm ci && npm run generate", ["package-lock.json", "index.ts"]),
    ],
)
def test_setup_inputs_include_sources_only_if_setup_reads_them(environment, scripts, command, expected):
    environment.commit_files(build_package(scripts=scripts, dependencies={"a": "1"}))
    globs = detect_setup_inputs(environment.repo, command or detect_project(environment.repo).setup)
    assert filter_matching_paths(globs, ["package-lock.json", "index.ts"]) == expected


def test_uv_setup_fails_for_stale_lock_file(environment):
    pyproject = "[project]\nname = 'shop'\nversion = '1'\nrequires-python = '>=3.9'\n"
    environment.commit_files({"pyproject.toml": pyproject})
    subprocess.run(["uv", "lock", "-q", "--offline"], cwd=environment.repo, env=environment.env, check=True)
    environment.run_git("add", "uv.lock")
    setup = detect_project(environment.repo).setup
    assert run_check_command(environment, environment.repo, setup, UV_OFFLINE="1")[0] == 0
    environment.write_files({"pyproject.toml": pyproject.replace("'1'", "'2'")})
    assert run_check_command(environment, environment.repo, setup, UV_OFFLINE="1")[0] != 0


@pytest.mark.parametrize(
    "files",
    [
        {
            ".github/workflows/ci.yml": "on: push\n"
            "jobs: {a: {steps: [3, {run: [x]}, {run: 'cd'}], env: [1]}, b: x}"
        },
        {".github/workflows/ci.yml": "[" * 100_000, ".pre-commit-config.yaml": "repos: [a, {hooks: [b]}]"},
        {".github/workflows/ci.yml": "on: push\njobs: &jobs {a: {steps: [*jobs]}}"},
        build_workflow("echo 'unterminated", "uv run", "python", "sh", "''", "make -C ..", "tox -e"),
        {"tox.ini": "[testenv\ncommands", "noxfile.py": "def (", "justfile": "test: test"},
        {"tox.ini": "[testenv]\ncommands = {[testenv]commands} {[testenv]commands}\n  tox"},
        {"Makefile": "A = $(A) $(A)\ninclude Makefile\nlint: lint\n\t$(MAKE) lint $(A) deploy"},
        {
            "package.json": '{"scripts": {"test": 1, "a": "npm run a"}, "workspaces": 3}',
            **build_workflow("npm run a"),
        },
    ],
)
def test_malformed_or_recursive_declarations_are_ignored(environment, files):
    assert detect_commands(environment, PYTHON_FILES | files) == {"tests": PYTEST}


COVERAGE = "python3 -m coverage"
THRESHOLD_CONFIG = {"pyproject.toml": "[tool.coverage.report]\nfail_under = 90"}
COVERAGE_CASES = {
    "option": (
        build_workflow("pytest --cov shop --cov-report xml --cov-fail-under 95 tests"),
        [f"{PYTEST} tests --cov=shop --cov-fail-under=95"],
    ),
    "setting": ({**THRESHOLD_CONFIG, **build_workflow("pytest tests --cov")}, [f"{PYTEST} tests --cov"]),
    "setting_that_ci_does_not_apply": (
        {**THRESHOLD_CONFIG, **build_workflow("coverage run -m pytest")},
        [PYTEST],
    ),
    "lifted_setting": ({**THRESHOLD_CONFIG, **build_workflow("pytest --cov --cov-fail-under=0")}, [PYTEST]),
    "lifted_default_option": (
        {"pytest.ini": "[pytest]\naddopts = --cov --cov-fail-under=90", **build_workflow("pytest --no-cov")},
        [f"{PYTEST} --no-cov"],
    ),
    "report_step": (
        {
            **THRESHOLD_CONFIG,
            **build_workflow("coverage run -p -m unittest", "coverage combine", "coverage xml"),
        },
        [f"{COVERAGE} run -p -m unittest && {COVERAGE} combine && {COVERAGE} report"],
    ),
    "report_in_tox": (
        {"tox.ini": "[testenv]\ncommands =\n coverage run runtests.py\n coverage report -m --fail-under 80"},
        [f"{COVERAGE} run runtests.py && {COVERAGE} report --fail-under=80"],
    ),
    "later_job": (
        {**build_workflow("pytest"), **build_workflow("pytest --cov --cov-fail-under=9", file="more.yml")},
        [f"{PYTEST} --cov --cov-fail-under=9"],
    ),
    "combined_jobs": (
        {
            **build_workflow("coverage run -m pytest"),
            **build_workflow("coverage report --fail-under=9", file="b.yml"),
        },
        [PYTEST],
    ),
    "combined_runs": (
        build_workflow(
            "pytest tests --cov", "pytest shop --cov --cov-append", "coverage report --fail-under=9"
        ),
        [f"{PYTEST} tests", f"{PYTEST} shop"],
    ),
    "omitted_tests": (build_workflow("pytest --run-network --cov --cov-fail-under=9"), [PYTEST]),
    "unknown_value": (build_workflow("pytest --cov=$SITE/shop --cov-fail-under=9"), [PYTEST]),
}


@pytest.mark.parametrize(("files", "expected_commands"), COVERAGE_CASES.values(), ids=COVERAGE_CASES)
def test_python_coverage_is_measured_only_for_a_threshold(environment, files, expected_commands):
    assert list(detect_commands(environment, PYTHON_FILES | files).values()) == expected_commands
    if "cov" in expected_commands[0]:
        expected_package = "coverage" if COVERAGE in expected_commands[0] else "pytest-cov"
        assert expected_package in detect_project(environment.repo).setup.split()


@pytest.mark.parametrize(
    ("steps", "settings", "expected_commands"),
    [
        (["npm run test:ci"], {}, ["npm test"]),
        (["npm run test:ci"], {"c8": {"check-coverage": True}}, ["npm run test:ci"]),
        (["npm run test:ci", "npx c8 check-coverage"], {}, ["npm run test:ci && npx c8 check-coverage"]),
        (["npx c8 --check-coverage --lines 90 jest"], {}, ["c8 --check-coverage --lines 90 jest"]),
        (["npm test", "npm run test:cov"], {}, ["npm test"]),
        (
            ["npm test", "npm run test:cov"],
            {"jest": {"coverageThreshold": {}}},
            ["npm test", "npm run test:cov"],
        ),
    ],
)
def test_node_coverage_is_measured_only_for_a_threshold(environment, steps, settings, expected_commands):
    scripts = {"test": "jest", "test:ci": "c8 npm test", "test:cov": "jest --coverage"}
    files = build_package(scripts=scripts, devDependencies={"jest": "*"}, **settings) | build_workflow(*steps)
    assert list(detect_commands(environment, files).values()) == expected_commands
