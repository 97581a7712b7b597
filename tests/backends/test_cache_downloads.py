"""Of a check's writes to a package cache on the base, only downloads are kept."""

import pytest

from crucible.backends.sandbox.cache_downloads import read_entry_stamps, remove_other_entries


def write_files(directory, files):
    for path, text in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text)


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "downloads", "builds"),
    [
        (
            "uv",
            {"wheels-v8/pypi/tool/1-py3.http": "", "sdists-v11/pypi/tool/1/id/tool.whl": ""},
            {"sdists-v11/path/key/id/project.whl": "", "wheels-v8/index/key/project/1-py3.rev": ""},
        ),
        (
            "pip",
            {"wheels/a/origin.json": '{"url": "https://index.test/tool.tar.gz"}', "wheels/a/tool.whl": ""},
            {"wheels/b/origin.json": '{"url": "file:///project.tar.gz"}', "wheels/b/project.whl": ""},
        ),
        (
            "npm",
            {"_cacache/content-v2/a": "", "_npx/a/package-lock.json": '"resolved": "https://npm.test"'},
            {"_npx/b/package-lock.json": '"resolved": "file:project.tgz"', "_npx/partial/package.json": ""},
        ),
        (
            "maven",
            {"tool/1/_remote.repositories": "tool-1.jar>central=\n", "tool/1/tool-1.jar": ""},
            {
                "project/1/_remote.repositories": "project-1.jar>=\n",
                "project/1/project-1.jar": "",
                "project/maven-metadata-local.xml": "",
                "absent/1/absent-1.pom.lastUpdated": "",
            },
        ),
        ("gradle", {"modules-2/files-2.1/tool.jar": ""}, {"build-cache-1/key": ""}),
        ("poetry", {"artifacts/tool.whl": ""}, {"virtualenvs/project/module.py": ""}),
    ],
)
def test_builds_of_the_project_and_seeded_entries_are_removed(tmp_path, name, downloads, builds):
    write_files(tmp_path, {f"{path}.seeded": "" for path in downloads})
    seeded_stamps = read_entry_stamps(tmp_path)
    write_files(tmp_path, downloads | builds)

    remove_other_entries(name, tmp_path, seeded_stamps, is_complete=True)

    assert list_files(tmp_path) == set(downloads)


@pytest.mark.parametrize("is_complete", [True, False])
def test_installation_is_kept_only_after_a_complete_run(tmp_path, is_complete):
    write_files(tmp_path, {"chrome/program": ""})

    remove_other_entries("puppeteer", tmp_path, {}, is_complete=is_complete)

    assert bool(list_files(tmp_path)) == is_complete


def test_go_test_results_expire(tmp_path):
    remove_other_entries("go-build", tmp_path, {}, is_complete=True)

    assert int((tmp_path / "testexpire.txt").read_text()) == 2**63 - 1
