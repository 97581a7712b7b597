import json

import pytest

from tests.support.risk_signals import find_signals, list_kinds


def format_package(**dependencies):
    return json.dumps({"name": "app", "dependencies": dependencies})


def format_npm_files(**dependencies):
    lock = {"lockfileVersion": 3, "packages": {"": {"dependencies": dependencies}}}
    return {"package.json": format_package(**dependencies), "package-lock.json": json.dumps(lock)}


def format_pnpm_files(**dependencies):
    entries = "".join(f"      {name}:\n        specifier: {value}\n" for name, value in dependencies.items())
    lock = (
        f"lockfileVersion: '9.0'\nimporters:\n  .: {{}}\n  lib/a:\n    dependencies:\n{entries}\npackages:\n"
    )
    return {"lib/a/package.json": format_package(**dependencies), "pnpm-lock.yaml": lock}


def format_yarn_files(**dependencies):
    lock = "".join(
        f'"{name}@{value}", {name}@*:\n  version "{value}"\n' for name, value in dependencies.items()
    )
    return {"package.json": format_package(**dependencies), "yarn.lock": lock}


def format_pyproject(**dependencies):
    requirements = [f"{name.upper()}[x] >= {value}; os_name != 'nt'" for name, value in dependencies.items()]
    return f'[project]\nname = "app"\nversion = "1.0"\ndependencies = {json.dumps(requirements)}\n'


def format_uv_files(**dependencies):
    entries = ", ".join(
        f'{{ name = "{name}", specifier = ">={value}" }}' for name, value in dependencies.items()
    )
    lock = 'version = 1\n\n[[package]]\nname = "app"\nversion = "1.0"\nsource = { editable = "." }\n'
    lock += f"[package.metadata]\nrequires-dist = [{entries}]\n"
    return {"pyproject.toml": format_pyproject(**dependencies), "uv.lock": lock}


def format_poetry_files(**dependencies):
    lock = f'[metadata]\ncontent-hash = "{dependencies}"\n'
    return {"pyproject.toml": format_pyproject(**dependencies), "poetry.lock": lock}


def format_cargo_files(**dependencies):
    manifest = '[package]\nname = "app"\nversion = "1.0.0"\n[dependencies]\n'
    lock = f'[[package]]\nname = "app"\nversion = "1.0.0"\ndependencies = {list(dependencies)}\n'
    for name, value in dependencies.items():
        manifest += f'{name} = "{value}"\n'
        lock += f'[[package]]\nname = "{name}"\nversion = "{value}"\nsource = "registry"\n'
    return {"Cargo.toml": manifest, "Cargo.lock": lock}


def format_go_files(**dependencies):
    modules = [f"example.com/{name} v{value}" for name, value in dependencies.items()]
    manifest = "module app\nrequire (\n" + "".join(f"\t{module} // indirect\n" for module in modules) + ")\n"
    return {"go.mod": manifest, "go.sum": "".join(f"{module}/go.mod h1:a=\n" for module in modules)}


@pytest.mark.parametrize(
    "format_files",
    [
        format_npm_files,
        format_pnpm_files,
        format_yarn_files,
        format_uv_files,
        format_poetry_files,
        format_cargo_files,
        format_go_files,
    ],
)
def test_lock_file_must_follow_its_manifest(environment, format_files):
    before = format_files(one="1.2.0")
    manifest_path, lock_path = before
    for after in (format_files(one="1.2.0", two="1.0.0"), format_files(one="2.0.0")):
        [signal] = find_signals(environment, before, {manifest_path: after[manifest_path]})
        assert (signal.kind, signal.severity, signal.path) == ("stale_lock_file", "blocking", lock_path)
        assert list_kinds(environment, before, after) == []
    stale_base = before | {manifest_path: after[manifest_path]}
    assert list_kinds(environment, stale_base, {manifest_path: after[manifest_path] + "\n"}) == []
    assert list_kinds(environment, before, {lock_path: "{[ invalid"}) in ([], ["stale_lock_file"])


def test_cargo_requirement_that_the_locked_version_meets_is_current(environment):
    before = format_cargo_files(one="1.2.0")
    assert list_kinds(environment, before, {"Cargo.toml": before["Cargo.toml"].replace("1.2.0", "1.1")}) == []


def test_replaced_go_module_needs_no_checksum(environment):
    before = format_go_files(one="1.2.0")
    manifest = before["go.mod"] + "require example.com/two v0.0.0\nreplace example.com/two => ./two\n"
    assert list_kinds(environment, before, {"go.mod": manifest}) == []


@pytest.mark.parametrize("format_files", [format_npm_files, format_pnpm_files, format_yarn_files])
def test_package_outside_the_workspace_is_not_compared(environment, format_files):
    edits = {"examples/b/package.json": format_package(two="1.0.0")}
    assert list_kinds(environment, format_files(one="1.2.0"), edits) == []


def test_deleted_lock_file_needs_review_unless_replaced(environment):
    before = format_npm_files(one="1.2.0")
    assert list_kinds(environment, before, {"package-lock.json": None}) == ["deleted_lock_file"]
    assert (
        list_kinds(environment, before, {"package-lock.json": None, **format_yarn_files(one="1.2.0")}) == []
    )


NODE_ROOT = ("package.json", '{"workspaces": ["./PATTERN", "!lib/old"]}')
NODE_MEMBER = ("package.json", format_package(one="1.0.0"))
# By lock file: the root's file, a member's file, the lock without that member, and the member's entry.
WORKSPACES = {
    "package-lock.json": (
        NODE_ROOT,
        NODE_MEMBER,
        '{"packages": {ENTRY "": {}}}',
        '"lib/a": {"dependencies": {"one": "1.0.0"}},',
    ),
    "pnpm-lock.yaml": (
        ("pnpm-workspace.yaml", "packages: ['PATTERN', '!**/old/**']"),
        NODE_MEMBER,
        "importers:\n  .: {}\nENTRY",
        "  lib/a: {dependencies: {one: {specifier: 1.0.0}}}",
    ),
    "yarn.lock": (
        NODE_ROOT,
        NODE_MEMBER,
        '__metadata:\n"one@npm:1.0.0":\nENTRY',
        '"app@workspace:lib/a":\n',
    ),
    "uv.lock": (
        ("pyproject.toml", '[tool.uv.workspace]\nmembers = ["PATTERN"]\nexclude = ["lib/old"]'),
        ("pyproject.toml", format_pyproject()),
        "version = 1\nENTRY",
        '[[package]]\nname = "app"\nsource = { editable = "lib/a" }\n',
    ),
    "Cargo.lock": (
        ("Cargo.toml", '[workspace]\nmembers = ["PATTERN"]\nexclude = ["lib/old"]'),
        ("Cargo.toml", '[package]\nname = "app"'),
        "version = 4\nENTRY",
        '[[package]]\nname = "app"\n',
    ),
}


@pytest.mark.parametrize("lock_path", WORKSPACES)
def test_new_workspace_member_must_be_in_lock_file(environment, lock_path):
    (root_path, root), (name, manifest), lock, entry = WORKSPACES[lock_path]
    workspace = {root_path: root.replace("PATTERN", "lib/*"), lock_path: lock.replace("ENTRY", "")}
    member = {f"lib/a/{name}": manifest}
    outsiders = {f"{directory}/{name}": manifest for directory in ("lib/old", "lib/b/example", "lib/.cache")}

    def is_stale(before, edits):
        return "stale_lock_file" in list_kinds(environment, before, edits)

    assert is_stale(workspace, member)
    assert is_stale(workspace | member | {root_path: root.replace("PATTERN", "other")}, workspace)
    assert not is_stale(workspace, member | {lock_path: lock.replace("ENTRY", entry)})
    assert not is_stale(workspace, outsiders)
    assert not is_stale(workspace | member, {f"lib/a/{name}": f"{manifest}\n"})


def test_yarn_1_lock_file_omits_only_workspace_packages(environment):
    before = {"package.json": '{"workspaces": ["lib/*"]}', "lib/b/package.json": '{"name": "b"}'}
    before["yarn.lock"] = "# yarn lockfile v1\n"
    assert list_kinds(environment, before, {"lib/a/package.json": format_package(b="1.0.0")}) == []
    edits = {"lib/a/package.json": format_package(c="1.0.0")}
    assert list_kinds(environment, before, edits) == ["stale_lock_file"]
