"""The sections of a brief about reproducers: the task's test, and the commands of a judge's findings."""

from collections.abc import Iterator

from crucible.config.stations import Station
from crucible.engine.steps.brief_format import BriefSection, format_bullets
from crucible.prompts import load_prompt
from crucible.rules.finding_decision import list_findings
from crucible.rules.task_progress import TaskProgress
from crucible.utils.text import format_code_block


def build_reproducer_section(progress: TaskProgress, station: Station) -> BriefSection:
    if (reproducer := progress.reproducer) is None:
        return "", ""
    tests = format_bullets(finding.message for finding in reproducer.findings)
    if not station.is_code_writer:
        return "The reproducer", load_prompt("briefs/reproducer", tests=tests, output="")
    text = load_prompt("briefs/reproducer", tests=tests, output=format_code_block(reproducer.detail))
    return "The reproducer", f"{text}\n\n{load_prompt('briefs/protected_reproducer')}"


def iterate_finding_sections(progress: TaskProgress, judge: str) -> Iterator[BriefSection]:
    verdicts = [
        item
        for item in progress.evidence_log.patch_evidence
        if (item.kind, item.name, item.outcome) == ("verdict", judge, "failed")
    ]
    if refuted_findings := [*list_findings(progress, verdict, "refuted") for verdict in verdicts[:1]]:
        text = "\n\n".join(
            f"{item}\n\n{format_code_block(item.reproducer, 'sh')}" for item in refuted_findings
        )
        yield "Refuted findings", load_prompt("briefs/refuted_findings", findings=text)
    yield "Reproducers", load_prompt("briefs/finding_reproducers")
