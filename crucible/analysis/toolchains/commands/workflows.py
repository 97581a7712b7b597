"""Reads the steps that GitHub Actions workflows run for a pull request or a push to a branch."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from crucible.analysis.documents import get_list, get_strings, get_table, get_text
from crucible.analysis.toolchains.base import ProjectManifests
from crucible.analysis.toolchains.commands.shell import UNKNOWN_VALUE, Command, parse_script

EXTERNAL_WORKFLOW_PROGRAM = "external-workflow"  # Stands for a job that another repository defines.

_WORKFLOW_PATH_PATTERN = re.compile(r"\.(?:github|gitea|forgejo)/workflows/[^/]+\.ya?ml")
_EXPRESSION_PATTERN = re.compile(r"\$\{\{(.*?)\}\}", re.DOTALL)
_EXCLUDED_NAME_PATTERN = re.compile(
    r"(?i)(?<![a-z])(?:release|publish|deploy|nightly|bench(?:marks?)?|fuzz(?:ing)?|codeql|downstream|e2e"
    r"|perf(?:ormance)?|miri|wasm|canary|autofix|codspeed)(?![a-z])"
)
_CHECK_NAME_PATTERN = re.compile(r"(?i)(?<![a-z])(?:tests?|ci|lint|checks?)(?![a-z])")
_VARIANT_NAME_PATTERN = re.compile(
    r"(?i)integration|msrv|min(?:imum|imal)?[-_ ]|oldest|lowest|legacy|alpha|beta|pypy|thread|smoke|docs"
    r"|scripts|example|compat|slow|stress|property|cross|alternative|runtime"
)
# A job that edits files or replaces dependencies checks a variant of the project.
_PROJECT_EDIT_PATTERN = re.compile(
    r"sed (?:-\w+ )*-i|git apply|(?:pnpm|yarn|bun|uv|poetry) add (?!-g|--global)"
)
_EXCLUDED_CONDITION_PATTERN = re.compile(
    r"(?i)refs/tags|ref_type|label|(?<!!)failure\(\)|^false$|(?:==|With\([\w.]+,) *'(?:windows|macos|nightly)"
    r"|^[^|]*event_name *== *'(?!pull_request|push)[^|]*$|!= *'(?:linux|ubuntu)"
)
# A pull request from a fork runs without secrets, so tests do not depend on these ones.
_SECRET_PATTERN = re.compile(r"secrets[.\[](?!GITHUB_TOKEN|CODECOV|COVERALLS)")
_MAX_MATRIX_VARIANTS = 12


def list_workflow_commands(manifests: ProjectManifests) -> list[Command]:
    """Return the commands of the jobs that verify a change, the most representative job first."""
    ranked_jobs = []
    for path in sorted(filter(_WORKFLOW_PATH_PATTERN.fullmatch, manifests.list_files(".git", ".forgejo"))):
        file_name = path.rpartition("/")[2]
        if _is_excluded_name(file_name):
            continue
        workflow = manifests.read_yaml(path)
        if not _runs_for_changes(workflow.get("on")):
            continue
        for name in get_table(workflow, "jobs"):
            job = get_table(workflow, "jobs", name)
            if _is_excluded_name(name) or "environment" in job or not _is_enforced(job):
                continue
            if get_text(job, "uses") and not get_text(job, "uses").startswith(("./", "$/")):
                job = _translate_external_job(job)
            commands = list(_read_job(manifests, workflow, job, f"{file_name}:{name}"))
            rank = (
                bool(re.search(r"(?i)windows|macos", " ".join(get_strings(job.get("runs-on"))))),
                "services" in job,
                bool(_VARIANT_NAME_PATTERN.search(f"{file_name} {name}")),
                any(_PROJECT_EDIT_PATTERN.match(" ".join(command.argv)) for command in commands),
                not _CHECK_NAME_PATTERN.search(f"{file_name} {name}"),
            )
            ranked_jobs.append((rank, commands))
    ranked_jobs.sort(key=lambda ranked_job: ranked_job[0])
    return [*commands for _, commands in ranked_jobs]


def _translate_external_job(job: dict[str, Any]) -> dict[str, Any]:
    """An input such as `commands: '["build", "test"]'` lists package scripts."""
    text = "" if "secrets" in job else " ".join(get_text(job, "with", key) for key in ("commands", "scripts"))
    scripts = [f"npm run {name}" for name in re.findall(r'"([\w:-]+)"', text)]
    if "pre-commit" in get_text(job, "uses").rpartition("/workflows/")[2]:
        scripts.append("pre-commit run")
    return {"steps": [{"run": script} for script in (EXTERNAL_WORKFLOW_PROGRAM, *scripts)]}


def _is_excluded_name(name: str) -> bool:
    """Return whether `name` is that of a job such as `release`, but not one such as `test-and-release`."""
    is_combined = _CHECK_NAME_PATTERN.search(name) and re.search(r"(?i)release|publish|deploy", name)
    return bool(_EXCLUDED_NAME_PATTERN.search(name)) and not is_combined


def _runs_for_changes(triggers: object) -> bool:
    names = set(triggers) if isinstance(triggers, dict) else set(get_strings(triggers))
    push = get_table(triggers, "push")
    if "tags" in push and "branches" not in push:
        names.discard("push")
    return not names.isdisjoint(("pull_request", "push", "merge_group", "workflow_call"))


def _is_enforced(job_or_step: Mapping[str, Any]) -> bool:
    return job_or_step.get("continue-on-error") != "true" and not _EXCLUDED_CONDITION_PATTERN.search(
        get_text(job_or_step, "if")
    )


def _read_job(
    manifests: ProjectManifests, workflow: dict[str, Any], job: dict[str, Any], name: str
) -> Iterator[Command]:
    job_env = get_table(workflow, "env") | get_table(job, "env")
    directories = [get_text(level, "defaults", "run", "working-directory") for level in (job, workflow)]
    steps = [step for step in _flatten_steps(manifests, get_list(job, "steps")) if _is_enforced(step)]
    seen_scripts = set()
    for index, matrix in enumerate(_list_matrix_variants(job)):
        commands, has_new_script = [], False
        for step in steps:
            raw_env = {key: get_text(env, key) for env in (job_env, get_table(step, "env")) for key in env}
            script = get_text(step, "run") or _translate_action(step)
            if not script or any(map(_SECRET_PATTERN.search, (script, *raw_env.values()))):
                continue
            env = {key: _substitute_expressions(value, matrix) for key, value in raw_env.items()}
            context = {**matrix, **{f"env.{key}": value for key, value in env.items()}}
            directory = get_text(step, "working-directory") or get_text(step, "with", "working-directory")
            cwd = _substitute_expressions(next(filter(None, (directory, *directories)), "."), context)
            script = _substitute_expressions(script, context)
            has_new_script |= (key := (script, cwd, env.get("TOXENV"))) not in seen_scripts
            seen_scripts.add(key)
            parent = Command((), env=env, origin=(f"{name}:{index}",)).with_cwd(cwd)
            for command in parse_script(script, parent):
                # The variables of a job with services hold the addresses of its containers.
                commands.append(replace(command, env={}) if "services" in job else command)
        if has_new_script:
            yield from commands


def _flatten_steps(manifests: ProjectManifests, steps: list[Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yield `steps`, with each local composite action and each parallel group replaced by its steps."""
    for step in map(get_table, steps):
        action, nested_steps = get_text(step, "uses"), get_list(step, "parallel")
        if action.startswith(("./", "$/")):
            paths = (f"{action[2:].rstrip('/')}/action.{extension}" for extension in ("yml", "yaml"))
            nested_steps = [*get_list(manifests.read_yaml(path), "runs", "steps") for path in paths]
        if not nested_steps:
            yield step
        elif depth < 2 and _is_enforced(step):
            inputs = (*get_table(step, "with").values(), *get_table(step, "env").values())
            if not any(map(_SECRET_PATTERN.search, get_strings(list(inputs)))):
                yield from _flatten_steps(manifests, nested_steps, depth + 1)


def _list_matrix_variants(job: dict[str, Any]) -> list[dict[str, str]]:
    """Return the first combination of the matrix, then each one that differs from it in one value."""
    matrix = get_table(job, "strategy", "matrix")
    axes = {
        key: values for key in matrix.keys() - {"include", "exclude"} if (values := get_list(matrix, key))
    }
    first = {key: values[0] for key, values in axes.items()}
    variants = [first] if first else []
    variants += [first | {key: value} for key in sorted(axes) for value in axes[key][1:_MAX_MATRIX_VARIANTS]]
    variants += [first | get_table(entry) for entry in get_list(matrix, "include")[:_MAX_MATRIX_VARIANTS]]

    def flatten_variant(variant: dict[str, Any]) -> Iterator[tuple[str, str]]:
        for key in variant:
            yield f"matrix.{key}", get_text(variant, key)
            yield from (
                (f"matrix.{key}.{name}", get_text(variant, key, name)) for name in get_table(variant, key)
            )

    is_dynamic = "matrix" in get_table(job, "strategy") and not variants
    return [dict(flatten_variant(variant)) for variant in variants] or [
        {"matrix": "dynamic"} if is_dynamic else {}
    ]


def _substitute_expressions(text: str, context: Mapping[str, str]) -> str:
    def evaluate_expression(match: re.Match[str]) -> str:
        for operand in map(str.strip, match[1].split("||")):
            if literal := re.fullmatch(r"'([^']*)'", operand):
                return literal[1]
            if operand == "github.workspace":
                return "."
            if not re.fullmatch(r"(?:matrix|env)\.[\w.-]+", operand) or "matrix" in context:
                return UNKNOWN_VALUE
            if value := context.get(operand):
                return value
        return ""

    return _EXPRESSION_PATTERN.sub(evaluate_expression, text)


def _translate_action(step: dict[str, Any]) -> str:
    """Return the shell equivalent of a well-known action, or "" for any other."""

    def get_input(name: str, default: str = "") -> str:
        return get_text(step, "with", name) or default

    version = get_input("version").removeprefix("v")
    launcher, suffix = ("uvx ", f"@{version}") if re.fullmatch(r"\d+\.\d+\.\d+", version) else ("", "")
    match get_text(step, "uses").partition("@")[0].lower():
        case "astral-sh/ruff-action" | "chartboost/ruff-action":
            return f"{launcher}ruff{suffix} {get_input('args', 'check')} {get_input('src', '.')}"
        case "psf/black":
            return f"{launcher}black{suffix} {get_input('options', '--check')} {get_input('src', '.')}"
        case "pre-commit/action" | "j178/prek-action":
            return f"pre-commit run {get_input('extra_args')}"
        case "golangci/golangci-lint-action":
            return "golangci-lint run"
        case "actions-rs/cargo":
            return f"cargo {get_input('command')} {get_input('args')}"
        case "pnpm/action-setup" | "pnpm/setup" if version:
            return f"npm install --global pnpm@{version}"
        case "liskin/gh-problem-matcher-wrap" | "coactions/setup-xvfb" | "nick-fields/retry":
            return get_input("run") or get_input("command")
        case _:
            return ""
