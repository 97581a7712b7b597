"""The `manual` backend: the operator performs the step."""

import json

from crucible.backends.attempt import DispatchAttempt
from crucible.backends.base import InProcessBackend
from crucible.backends.failure_classifier import AttemptError
from crucible.domain.usage import Usage
from crucible.utils.text import format_code_block, truncate_to_line


class ManualBackend(InProcessBackend):
    title = "The manual step"
    unsupported_settings = (
        "model",
        "skill",
        "env",
        "mcp",
        "options.effort",
        "options.max_turns",
        "options.tools",
    )

    async def run_attempt(self, attempt: DispatchAttempt) -> None:
        reporter = attempt.reporter
        answer = await reporter.wait_with_timers_paused(reporter.callbacks.request_manual_step(attempt.brief))
        if answer is None:
            raise AttemptError("unanswered", remedy="Continue the task in the chat.")
        attempt.record_usage(Usage(cost=0), enforce_budget=False)
        text = answer.text.strip()
        if attempt.config.station.role == "judge":
            attempt.record_text(_format_verdict(text, is_passed=answer.allow))
        elif answer.allow:
            attempt.record_text(text or "Completed manually.")
        else:
            remedy = "Retry when an operator can perform the step."
            raise AttemptError("unanswered", text, summary="was declined", remedy=remedy)


def _format_verdict(text: str, *, is_passed: bool) -> str:
    """Format the operator's answer as the JSON block that a judge station must return."""
    text = text or ("Passed manually." if is_passed else "Failed manually, with no reason given.")
    verdict = {
        "verdict": "pass" if is_passed else "fail",
        "summary": truncate_to_line(text),
        "findings": [] if is_passed else [{"severity": "blocking", "message": text}],
    }
    return format_code_block(json.dumps(verdict), "json")
