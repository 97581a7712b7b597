import shutil

import pytest

from crucible.analysis.todo_comments import find_todo_comments


def list_todos(environment):
    return [(todo.path, todo.line, todo.kind, todo.text) for todo in find_todo_comments(environment.repo)]


def test_todos_are_found_only_in_comments(environment):
    environment.write_files(
        {
            "a.py": '\ufeffx = "# TODO: no"\r\n"""\r\n# TODO: no\r\n"""\r\n'
            "y = 1  # FIXME(ann): round\r\nTODO = 1",
            "b.ts": "const u = `// TODO: no`\n/*\n * TODO: retry\n * on failure\n */\n"
            "// The TODO list is shown.",
            "c.rs": "fn f<'a>(x: &'a str) {} // TODO\n\n// TODOS are fine",
            "d.md": "# TODO: no\n```\n<!-- TODO: no -->\n```\n<!-- TODO: add a picture -->",
            "Makefile": "# TODO - cache this.\n# Builds it all.\n",
            "e.sql": "select 1; -- FIXME slow\nselect 2; -- another remark",
        }
    )
    assert list_todos(environment) == [
        ("Makefile", 1, "TODO", "cache this."),
        ("a.py", 5, "FIXME", "round"),
        ("b.ts", 3, "TODO", "retry on failure"),
        ("c.rs", 1, "TODO", ""),
        ("d.md", 5, "TODO", "add a picture"),
        ("e.sql", 1, "FIXME", "slow"),
    ]


@pytest.mark.parametrize("is_git_repository", [True, False])
def test_ignored_files_are_not_searched(environment, is_git_repository):
    files = dict.fromkeys(
        ["app.py", "build/a.py", "legacy/a.py", "legacy/keep.py", "vendor/a.py"], "# TODO: x"
    )
    environment.commit_files(
        {".gitignore": "build/", ".crucibleignore": "\ufefflegacy/*\r\n\r\n!legacy/keep.py\r\n"}
    )
    environment.write_files(files)
    if not is_git_repository:
        shutil.rmtree(environment.repo / ".git")
    assert [path for path, *_ in list_todos(environment)] == ["app.py", "legacy/keep.py"]


def test_keys_are_unique_and_independent_of_line_number(environment):
    environment.commit_files(
        {"a.py": "# TODO: same\nx = 1\n# TODO: same\n# FIXME: other\n", "b.py": "# TODO: same"}
    )
    keys = {todo.key for todo in find_todo_comments(environment.repo)}
    environment.write_files(
        {"a.py": "# FIXME:  other\n\ndef f():\n    # TODO: same\n    x = 1  # TODO: same\n"}
    )
    assert len(keys) == 4
    assert {todo.key for todo in find_todo_comments(environment.repo)} == keys


@pytest.mark.parametrize(
    ("name", "unterminated_string"), [("a.js", "const tick = /`/"), ("a.java", 'x = """')]
)
def test_unterminated_string_does_not_cause_catastrophic_backtracking(environment, name, unterminated_string):
    environment.commit_files({name: f"{unterminated_string}\n" + 'say("line\\n")\n' * 100 + "// TODO: found"})
    assert list_todos(environment) == [(name, 102, "TODO", "found")]
