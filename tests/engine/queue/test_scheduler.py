import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crucible.domain.task import QueueEntry
from crucible.engine.queue.path_overlap import PathOverlapDetector
from crucible.engine.queue.scheduler import Scheduler, get_sort_key
from crucible.git.repository import Repository

LANE_LIMITS = {"db": 1, "web": 2}
OVERLAPPING_PATTERNS = [
    ("src/**", "src/dates/parse.py"),
    ("src", "src/a.py"),
    ("./src/", "/src/*.py"),
    ("*.py", "src/**"),
    ("src/*.py", "src/test_*"),
    ("**/test_*.py", "tests/"),
    ("lib/v1.2", "lib/v1.2/a.c"),
    ("util.py", "pkg/**"),  # Git has pkg/util.py.
    ("**", "a.txt"),
    ("a.txt", "a.txt"),
    ("src/[ab].py", "src/a.py"),
]
DISJOINT_PATTERNS = [
    ("src/**", "tests/**"),
    ("a.txt", "b.txt"),
    ("a/", "b/"),
    ("*.py", "*.md"),
    ("*.md", "src/a.py"),
    ("util.py", "docs/**"),
    ("src/a*", "src/b*"),
    ("src/dates/**", "src/datesx/**"),
    ("!src/**", "src/**"),
]


def test_patterns_overlap_if_they_can_match_same_file(environment):
    environment.commit_files({"pkg/util.py": ""})
    overlap = PathOverlapDetector(Repository(environment.repo, environment.repo / ".crucible"))
    for pairs, expected in ((OVERLAPPING_PATTERNS, True), (DISJOINT_PATTERNS, False)):
        assert [pair for pair in pairs if {overlap(*pair), overlap(*pair[::-1])} != {expected}] == []


@st.composite
def generate_entries(draw):
    return [
        QueueEntry(
            number,
            f"t{number}",
            "",
            "queued",
            draw(st.sampled_from(["critical", "high", "normal", "low"])),
            draw(st.sampled_from([None, "db", "web", "uncapped"])),
            tuple(f"t{n}" for n in draw(st.sets(st.integers(0, number - 1), max_size=2))) if number else (),
            tuple(draw(st.sets(st.sampled_from("abc"), max_size=2))),
        )
        for number in range(draw(st.integers(1, 9)))
    ]


@settings(max_examples=120)
@given(generate_entries(), st.data())
def test_scheduler_matches_brute_force_selection(plan, data):
    scheduler, tasks = Scheduler(LANE_LIMITS, str.__eq__), {}

    def set_state(entry, state):
        tasks[entry.id] = entry._replace(state=state)
        scheduler.update_task(tasks[entry.id], is_requested=state == "queued")

    def can_start(entry):
        running = [other for other in tasks.values() if other.state == "running"]
        return (
            entry.state == "queued"
            and all(tasks[other].state in ("shipped", "proposed") for other in entry.depends_on)
            and sum(other.lane == entry.lane for other in running) < LANE_LIMITS.get(entry.lane, 99)
            and not any(set(other.allowed_paths) & set(entry.allowed_paths) for other in running)
        )

    for entry in data.draw(st.permutations(plan)):
        set_state(entry, "queued")
    states = st.sampled_from(["shipped", "proposed", "queued", "stuck", "running", "discarded"])
    for step in data.draw(
        st.lists(st.none() | st.tuples(st.sampled_from(plan), states), min_size=8, max_size=30)
    ):
        if step:
            set_state(*step)
            continue
        expected = min(filter(can_start, tasks.values()), key=get_sort_key, default=None)
        claimed = scheduler.claim_next_task()
        assert (claimed and claimed.id) == (expected and expected.id)
        if claimed:
            tasks[claimed.id] = claimed._replace(state="running")


@pytest.mark.parametrize("private_prefixes", [(), ("private",)])
def test_path_comparisons_are_linear_for_tasks_with_shared_scope(private_prefixes):
    comparisons = []
    scheduler = Scheduler({}, lambda left, right: comparisons.append(1) or left == right)
    for number in range(2000):
        scope = (*(f"{name}{number}" for name in private_prefixes), "tests/**")
        scheduler.update_task(
            QueueEntry(number, f"t{number}", "", "queued", allowed_paths=scope), is_requested=True
        )
    order = []
    while entry := scheduler.claim_next_task():
        assert scheduler.claim_next_task() is None
        order.append(entry.number)
        scheduler.update_task(entry._replace(state="shipped"))
    assert order == list(range(2000))
    assert len(comparisons) <= 4 * 2000
