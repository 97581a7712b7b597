"""What the gate says about checks that allow delivery without an ordinary pass."""

from collections.abc import Iterator

from crucible.domain.evidence import WRONG_IMPORT_SUMMARY
from crucible.rules.required_checks import is_static_check
from crucible.rules.task_progress import TaskProgress


def iterate_check_cautions(progress: TaskProgress) -> Iterator[str]:
    log = progress.evidence_log
    for name in dict.fromkeys(item.name for item in log.evidence if item.is_flaky):
        yield f"The check {name} is flaky: it failed, then passed on the same files when it ran alone."
    for check in progress.checks:
        result, name = log.find_check_result(check), check.name.partition(":")[2]
        if result and check.purpose == "command" and WRONG_IMPORT_SUMMARY in result.summary:
            yield (
                f"The check {check.name} bypasses PYTHONPATH, so {WRONG_IMPORT_SUMMARY}. "
                "Set a `workspace.setup` that creates a `.venv`, and use its Python."
            )
        if result and result.passed and check.purpose == "new_findings":
            reason = (
                "It reports no new finding" if is_static_check(check.check) else "Its coverage is too low"
            )
            yield f"The check {name} fails, as it does on the base. {reason}."
        elif result and not result.passed and check.purpose == "base_config":
            yield f"The change edits the config of checks, and {name} fails with the base's config."
