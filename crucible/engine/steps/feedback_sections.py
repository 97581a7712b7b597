"""The sections of a brief that come from people and hooks: reviews, answers, manual edits and templates."""

from collections.abc import Iterator, Sequence

from crucible.domain.evidence import Evidence
from crucible.domain.task import require_change
from crucible.engine.delivery.target import TargetResolver
from crucible.engine.resources import ProjectResources
from crucible.prompts import load_prompt
from crucible.rules.feedback import MODEL_AUTHOR
from crucible.rules.task_progress import TaskProgress
from crucible.utils.text import format_code_block, truncate_middle
lazy from crucible.engine.delivery.commit_message import PULL_REQUEST_SEPARATOR
lazy from crucible.engine.delivery.pull_request_template import read_pull_request_template

_MAX_EDIT_CHARACTERS = 20_000


def iterate_feedback_sections(
    resources: ProjectResources, progress: TaskProgress, name: str, repairs: Sequence[Evidence]
) -> Iterator[tuple[str, str]]:
    """Yield a heading and a body, which may be empty, for each section of the brief of station `name`."""
    evidence, role = progress.evidence_log.evidence, progress.get_role(name)
    reviews = [item for item in evidence if item.kind == "comment"]
    yield "Earlier review comments", _format_reviews([item for item in reviews if item not in repairs])
    yield "Questions that were asked, and their answers", "\n\n".join(_iterate_answers(evidence))
    if role == "write":
        yield "The operator's manual edits", _format_manual_edits(resources, progress)
        if requested := _format_reviews([item for item in repairs if item.kind == "comment"]):
            yield "Requested changes", load_prompt("briefs/requested_changes", comments=requested)
        if any(item.kind == "answer" for item in repairs):
            yield "What to do now", load_prompt("briefs/answered")
    if role == "deliver":
        yield "A hook rejected an earlier message", _format_rejection(evidence)
        yield "The pull request", _format_template_request(resources, progress)


def _format_reviews(reviews: Sequence[Evidence]) -> str:
    return "\n\n".join(f"### From {_describe_author(review)}\n\n{review.detail}" for review in reviews)


def _describe_author(item: Evidence) -> str:
    return item.by if item.by == MODEL_AUTHOR else "the operator"


def _iterate_answers(evidence: Sequence[Evidence]) -> Iterator[str]:
    question = ""
    for item in evidence:
        if item.kind == "question":
            question = item.summary
        elif item.kind == "answer":
            yield f"{item.name} asked:\n\n{format_code_block(question)}"
            yield f"The answer from {_describe_author(item)}:\n\n{format_code_block(item.detail)}"


def _format_manual_edits(resources: ProjectResources, progress: TaskProgress) -> str:
    edits = [
        item for item in progress.evidence_log.list_after(progress.last_write_index) if item.kind == "edit"
    ]
    diff = "".join(resources.repository.get_diff(edit.key, edit.tree) for edit in edits)
    block = format_code_block(truncate_middle(diff, _MAX_EDIT_CHARACTERS), "diff")
    return diff and load_prompt("briefs/manual_edits", diff=block)


def _format_rejection(evidence: Sequence[Evidence]) -> str:
    """Include it after a later change too, since the hook's rule still applies."""
    rejection = next(
        (item for item in reversed(evidence) if item.kind == "message" and not item.passed), None
    )
    if rejection is None:
        return ""
    message, output = format_code_block(rejection.commit_message), format_code_block(rejection.detail)
    return load_prompt("briefs/rejected_message", message=message, output=output)


def _format_template_request(resources: ProjectResources, progress: TaskProgress) -> str:
    template = read_pull_request_template(resources.repository, require_change(progress.task).base)
    if not template or TargetResolver(resources).resolve_target(progress.task).forge is None:
        return ""
    block = format_code_block(template, "markdown")
    return load_prompt("briefs/pull_request_template", separator=PULL_REQUEST_SEPARATOR, template=block)
