"""Builds a station's brief directly from the task's record, so that no model paraphrases it."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from crucible.config.stations import Station
from crucible.domain.evidence import Evidence
from crucible.domain.review_item import ReviewItem
from crucible.domain.task import require_change
from crucible.engine.resources import ProjectResources
from crucible.engine.steps.brief_format import (
    BriefSection,
    format_bullets,
    format_diff,
    format_document,
    format_failures,
    format_quote,
    format_section,
    format_task_name,
)
from crucible.engine.steps.feedback_sections import iterate_feedback_sections
from crucible.engine.steps.reproducer_sections import build_reproducer_section, iterate_finding_sections
from crucible.engine.steps.request_sections import iterate_request_sections
from crucible.git.repository import Repository
from crucible.prompts import load_prompt
from crucible.rules.changed_tests import list_tests_to_justify
from crucible.rules.review_items import list_review_items
from crucible.rules.task_progress import ACTION_NAME, TaskProgress
from crucible.rules.untested_lines import describe_untested_lines
from crucible.store import Store
from crucible.utils.frozen import frozen_dataclass
from crucible.utils.text import format_code_block, format_truncated_list, truncate_middle, truncate_to_line
lazy from crucible.execution.secret_masks import build_mask_plan
lazy from crucible.rules.caveats import extract_caveats

_MAX_ITEM_CHARACTERS = 600
_MAX_LISTED_PATHS = 20


@frozen_dataclass
class Brief:
    text: str
    follow_up: str = ""  # Only the new sections, for an agent that resumes its conversation.
    items: Sequence[ReviewItem] = ()  # What a judge must decide on, or a writer must justify.
    accepts_reproducers: bool = False  # Only a judge of the tree has code to run them on.
    interruption_text: str = ""  # The part of `text` that says that the previous dispatch did not finish.

    @property
    def digest(self) -> str:
        """Equal for a dispatch and for its repetition after an interruption."""
        return hashlib.sha256(
            self.text.replace(self.interruption_text, "", 1).encode(errors="replace")
        ).hexdigest()


def build_task_brief(
    resources: ProjectResources, progress: TaskProgress, name: str, repairs: Sequence[Evidence]
) -> Brief:
    store, repository = resources.store, resources.repository
    task, station = progress.task, progress.config.stations[name]
    tests_to_justify = list_tests_to_justify(progress, repairs)
    judges_tree = station.role == "judge" and progress.is_tree_judge(name)
    review_items = list_review_items(progress) if judges_tree else []
    interruption = _build_interruption_section(store, progress, name)
    updates: list[BriefSection] = [
        interruption,
        ("Persistent instructions from the operator", _format_instructions(store)),
        ("Notes added since the task opened, newest last", format_bullets(task.notes)),
        (
            "What the supervisor asks of you now",
            task.requested_brief if task.requested_station == name else "",
        ),
        _build_justification_section(tests_to_justify, repairs)
        if tests_to_justify
        else _build_repair_section([item for item in repairs if item.kind not in ("comment", "answer")]),
        *iterate_feedback_sections(resources, progress, name, repairs),
    ]
    context = [
        _build_checks_section(progress),
        _build_secrets_section(resources, station),
        *_iterate_upstream_sections(store, progress, name, hides_claims=station.role == "judge"),
        build_reproducer_section(progress, station),
        _build_attempts_section(progress, name),
        *_iterate_change_sections(repository, progress, name, repairs),
    ]
    text = format_document(
        f"Station {name}, task {format_task_name(task)}",
        station.prompt or station.description,
        [
            *iterate_request_sections(store, progress),
            *context,
            *updates,
            _build_review_section(review_items),
            *(iterate_finding_sections(progress, name) if judges_tree else ()),
            _build_reply_section(station),
            ("If you need an answer", load_prompt("briefs/ask") if station.role == "write" else ""),
        ],
    )
    has_updates = repairs or task.requested_station == name
    return Brief(
        text,
        format_document(f"Station {name}, task {task.id}, continued", "", updates) if has_updates else "",
        tests_to_justify or review_items,
        judges_tree,
        interruption_text=f"\n\n{format_section(interruption)}" if interruption[1] else "",
    )


def build_checkout_brief(
    resources: ProjectResources, name: str, request: str, operator_request: str
) -> Brief:
    store, station = resources.store, resources.config.stations[name]
    location = (
        "There is no task. This directory is a copy of the operator's checkout; `git diff` shows their edits."
    )
    sections = [
        (
            "The operator's original request",
            format_quote(operator_request) if operator_request != request else "",
        ),
        ("What the supervisor asks of you", f"{request}\n\n{location}"),
        ("Persistent instructions from the operator", _format_instructions(store)),
        _build_reply_section(station),
    ]
    return Brief(format_document(f"Station {name}", station.prompt or station.description, sections))


def build_handoff_prompt(store: Store, repository: Repository, progress: TaskProgress) -> str:
    """Describe the task and its state, for an agent or a person who continues it outside Crucible."""
    task, change = progress.task, progress.task.change
    failures = (item for item in progress.list_current_evidence() if not item.passed and item.required)
    sections = [
        *iterate_request_sections(store, progress),
        _build_checks_section(progress),
        *_iterate_upstream_sections(store, progress, "", hides_claims=False),
        ("Persistent instructions from the operator", _format_instructions(store)),
        ("Notes added since the task opened, newest last", format_bullets(task.notes)),
        (
            f"The change so far, on top of {change.base}",
            format_diff(repository, change.base_tree, change.tree),
        )
        if change
        else ("", ""),
        ("What is still wrong", format_failures(failures)),
    ]
    return format_document(f"Task {format_task_name(task)}", "", sections)


def add_verdict_reminder(brief: Brief, reply: str) -> Brief:
    reminder = f"Your reply did not end with a valid verdict.\n\n{load_prompt('briefs/verdict')}"
    text = (
        f"{brief.text}\n## Your first reply\n\n{format_quote(truncate_middle(reply, 8000))}\n\n{reminder}\n"
    )
    return replace(brief, text=text, follow_up=reminder)


def _build_checks_section(progress: TaskProgress) -> BriefSection:
    commands = (
        f"{required.name}: `{required.check.command}`"
        for required in progress.checks
        if required.purpose == "command"
    )
    return "The checks that Crucible runs", format_bullets(commands)


def _build_secrets_section(resources: ProjectResources, station: Station) -> BriefSection:
    if station.mode != "act" or not (scan := resources.scan_copied_files()):
        return "", ""
    plan = build_mask_plan(scan, resources.config.workspace.unmasked)
    paragraphs = [
        load_prompt(f"briefs/{name}", paths=_format_paths(paths))
        for name, paths in (("masked_secrets", plan.masked_files), ("withheld_files", plan.withheld_files))
        if paths
    ]
    return "Masked secrets", "\n\n".join(paragraphs)


def _format_paths(paths: Iterable[str]) -> str:
    names = [f"`{path}`" for path in sorted(paths, key=lambda path: (path.count("/"), path))]
    return format_truncated_list(names, _MAX_LISTED_PATHS)


def _build_attempts_section(progress: TaskProgress, name: str) -> BriefSection:
    escalations = (item for item in progress.evidence_log.evidence if item.kind == "escalation")
    accounts = "\n\n".join(item.detail for item in escalations if item.name == name and item.detail)
    return "Earlier attempts", accounts and load_prompt("briefs/earlier_attempts", accounts=accounts)


def _build_interruption_section(store: Store, progress: TaskProgress, name: str) -> BriefSection:
    dispatches = (
        store.dispatches.list_for_task(progress.task.id) if progress.get_role(name) == "write" else []
    )
    previous = next((record for record in reversed(dispatches) if record.station == name), None)
    if previous is None or previous.state == "done":
        return "", ""
    # The rest of the summary is for the operator.
    cause = previous.summary.partition(". ")[0].rstrip(".") or "It was canceled"
    return "You were interrupted", load_prompt("briefs/interrupted", cause=cause)


def _iterate_upstream_sections(
    store: Store, progress: TaskProgress, name: str, *, hides_claims: bool
) -> Iterator[BriefSection]:
    """Yield advisory reports in full, and other writers' reports as claims, or only their caveats."""
    log = progress.evidence_log
    for other, station in progress.config.stations.items():
        report = log.find_latest("report", other)
        if report is None or station.role == "deliver":
            continue
        if station.is_code_writer and log.get_index(report) < log.last_restart_index:
            continue
        if station.role == "advise":
            owner = "Your earlier" if other == name else f"The {other} station's"
            text = store.artifacts.read_report(progress.task.id, report)
            yield f"{owner} {station.artifact_type}", format_quote(text)
        elif hides_claims:
            yield f"Caveats that {other} stated", format_quote(_find_caveats(store, progress, other))
        elif other != name:
            yield f"What {other} says it did (a claim, not evidence)", format_quote(report.detail)
    if progress.task.spec.run and (report := progress.evidence_log.find_latest("report", ACTION_NAME)):
        yield "The command's output", format_code_block(report.detail)


def _find_caveats(store: Store, progress: TaskProgress, writer: str) -> str:
    """Return the caveats of the latest report of `writer` that addresses them."""
    log = progress.evidence_log
    for item in reversed(log.list_after(log.last_restart_index)):
        if (item.kind, item.name) == ("report", writer):
            caveats = extract_caveats(store.artifacts.read_report(progress.task.id, item))
            if caveats is not None:
                return caveats
    return ""


def _iterate_change_sections(
    repository: Repository, progress: TaskProgress, name: str, repairs: Sequence[Evidence]
) -> Iterator[BriefSection]:
    task, change, station = progress.task, require_change(progress.task), progress.config.stations[name]
    if station.when == "stale_docs":
        yield "Docs that may be stale", format_bullets(change.stale_docs)
    if task.files:
        location = " (it is in this directory already)" if station.role == "write" else ""
        yield f"The change so far{location}", format_diff(repository, change.base_tree, change.tree)
        shown_names = {name, *(item.name for item in repairs)}
        evidence = (item for item in progress.list_current_evidence() if item.name not in shown_names)
        yield "Evidence on this version", format_bullets(map(str, evidence))
        if station.role == "judge":
            untested_lines = describe_untested_lines(progress.list_current_evidence())
            yield "Coverage (advisory: read these lines closely)", format_bullets(untested_lines)
    if station.role == "deliver" and not repository.is_empty_commit(change.base):
        yield "Recent commits", format_bullets(repository.list_recent_subjects(change.base))
    verdicts = [
        item
        for item in progress.evidence_log.list_after(progress.evidence_log.last_restart_index)
        if (item.kind, item.name) == ("verdict", name) and item.outcome in ("passed", "failed")
    ]
    if verdicts:
        yield (
            "Your earlier findings",
            f"{load_prompt('briefs/later_round')}\n\n{format_failures(verdicts[-1:])}",
        )
        if task.files:
            yield (
                "What has changed since",
                format_diff(repository, verdicts[-1].tree, change.tree) or "Nothing.",
            )


def _build_repair_section(repairs: Sequence[Evidence]) -> BriefSection:
    parts = [load_prompt("briefs/repair"), format_failures(repairs)] if repairs else []
    return "What to repair", "\n\n".join(parts)


def _build_justification_section(tests: Sequence[ReviewItem], proofs: Sequence[Evidence]) -> BriefSection:
    outputs = [format_code_block(proof.detail) for proof in proofs if proof.detail]
    text = "\n\n".join([format_bullets(map(_format_review_item, tests)), *outputs])
    return "Changed tests to justify", load_prompt("briefs/justify_tests", tests=text)


def _build_review_section(items: Sequence[ReviewItem]) -> BriefSection:
    text = format_bullets(map(_format_review_item, items))
    return "Items to accept or reject", text and load_prompt("briefs/review_items", items=text)


def _format_review_item(item: ReviewItem) -> str:
    line = f"`{item.id}`: {truncate_to_line(item.description, _MAX_ITEM_CHARACTERS)}"
    return f"{line}\n  Justification: {item.justification}" if item.justification else line


def _build_reply_section(station: Station) -> BriefSection:
    if station.role == "write":
        return "Your caveats", load_prompt("briefs/caveats")
    return "Your verdict", load_prompt("briefs/verdict") if station.role == "judge" else ""


def _format_instructions(store: Store) -> str:
    return format_bullets(instruction.text for instruction in store.instructions.list_all())
