"""Which differences between the base's per-test results and the change's fail test proof."""

from functools import partial

import pytest

from crucible.analysis.test_results.comparison import ResultComparison
from crucible.analysis.test_results.records import CaseResult
from crucible.analysis.test_results.sources import find_sources, select_test_files
from crucible.git.command import Git

FILES = {
    "a.test.js": "it('one'); it('two'); it('don\\'t'); for (name of locales) it(`in ${name}`)",
    "b.test.js": "it('other')",
    "pkg/a_test.go": "func TestOne(t *testing.T) {}",
    "src/old.rs": "#[test] fn inline() {}",
}


def parse_results(text):
    """Parse "SUITE:NAME=STATUS, ...". The default status is `passed`."""
    results = []
    for entry in filter(None, text.split(", ")):
        test_id, _, status = entry.partition("=")
        suite, _, name = test_id.partition(":")
        path = f"{suite}.test.js" if len(suite) == 1 else ""
        results.append(CaseResult(path or suite, name, status or "passed", path))
    return {result.id: result for result in results}


@pytest.mark.parametrize(
    ("base", "candidate", "changed_path", "expected"),
    [
        pytest.param("a:one, a:two", "a:one", "", {"two": "unfinished"}, id="vanished"),
        pytest.param("a:one, a:don't", "a:one", "", {"don't": "unfinished"}, id="escaped title"),
        pytest.param("a:one, a:two", "a:one", "a.test.js", {"two": "deleted"}, id="deleted"),
        pytest.param("a:one", "a:one=skipped", "", {"one": "skipped"}, id="skipped"),
        pytest.param("a:one", "a:one=failed", "", {"one": "failed"}, id="hidden failure"),
        pytest.param("a:one", "a:", "", {"one": "unfinished"}, id="file exits on import"),
        pytest.param("a:one", "b:new", "b.test.js", {"one": "unfinished"}, id="unrelated new test"),
        pytest.param("a:one", "a:one, a:new=unfinished", "", {"new": "unfinished"}, id="new test exits"),
        pytest.param(
            "a:in de, a:in fr", "a:in de, a:=unfinished", "", {"in fr": "unfinished"}, id="cut short"
        ),
        pytest.param("a:one, a:two[1]", "a:one", "", {"two[1]": "unfinished"}, id="no parameters left"),
        pytest.param("pkg:TestOne", "", "pkg/a.go", {"TestOne": "unfinished"}, id="go init"),
        pytest.param(
            "lib:old::inline, lib:x", "lib:x", "src/old.rs", {"old::inline": "deleted"}, id="module"
        ),
        pytest.param("a:one", "a:renamed", "a.test.js", {}, id="renamed"),
        pytest.param("a:one", "b:renamed", "a.test.js", {}, id="moved and renamed"),
        pytest.param("lib:old::inline", "core:new::inline", "src/old.rs", {}, id="moved module"),
        pytest.param("a:one[1], a:one[2]", "a:one[3]", "", {}, id="parametrized"),
        pytest.param("pkg:TestOne, pkg:TestOne/a", "pkg:TestOne", "", {}, id="subtest"),
        pytest.param("a:in de, a:in fr", "a:in de", "", {}, id="generated"),
        pytest.param("a:id 81f2", "a:id 07aa", "", {}, id="random name"),
        pytest.param("a:one=skipped, a:two=unfinished", "a:two=unfinished", "", {}, id="same on base"),
    ],
)
def test_comparison_with_base(environment, base, candidate, changed_path, expected):
    environment.commit_files(FILES)
    sources = partial(find_sources, Git(environment.repo), "HEAD")
    comparison = ResultComparison(parse_results(base), {changed_path} - {""}, sources)
    problems = comparison.list_problems(parse_results(candidate), None, has_old_run_passed=True)

    assert {problem.test.name: problem.status for problem in problems} == expected


def test_source_of_test_without_path_is_found_by_title(environment):
    environment.commit_files(FILES)
    tests = list(parse_results("pkg:TestOne/a, lib:old::inline").values())
    sources = find_sources(Git(environment.repo), "HEAD", tests)

    assert [source.path for source in sources.values()] == ["pkg/a_test.go", "src/old.rs"]


@pytest.mark.parametrize(
    ("files", "is_selected"),
    [
        ({"test_a.py": "def test_a(): pass"}, True),
        ({"test_a.py": "import calc\ncalc.add = max"}, False),
        ({"test_base.py": "class Base: pass"}, False),
        ({"test_a.py": "def test_a(): pass", "tests/data.txt": "1"}, False),
    ],
    ids=["independent", "monkeypatch", "imported", "data"],
)
def test_files_are_selected_only_if_no_other_test_depends_on_them(environment, files, is_selected):
    environment.commit_files({**files, "test_b.py": "from test_base import Base"})
    results = {path: CaseResult(path, "test", "passed", path) for path in ("test_a.py", "test_base.py")}

    assert bool(select_test_files(Git(environment.repo), "HEAD", list(files), results)) == is_selected
