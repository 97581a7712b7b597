"""The `model` backend: one completion from a supervisor model, with the brief as its only input."""

import time
from dataclasses import replace
from typing import get_args

from crucible.backends.attempt import DispatchAttempt
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import InProcessBackend
from crucible.backends.failure_classifier import AttemptError
from crucible.backends.requests import DispatchFailureKind
from crucible.config.providers import ReasoningEffort
from crucible.errors import CrucibleError, UsageError
from crucible.providers.completion import complete_prompt
from crucible.providers.errors import ContextOverflowError, CredentialsError, NoCreditError, RateLimitError
from crucible.providers.model_selection import NoModelError, SelectedModel, select_model

_KINDS_BY_ERROR_TYPE: dict[type[CrucibleError], DispatchFailureKind] = {
    RateLimitError: "rate_limit",
    NoCreditError: "no_credit",
    ContextOverflowError: "context",
    CredentialsError: "not_logged_in",
    NoModelError: "not_logged_in",
    UsageError: "unsupported",
}


class ModelBackend(InProcessBackend):
    title = "The model"
    unsupported_settings = ("skill", "env", "mcp", "role=write")

    async def run_attempt(self, attempt: DispatchAttempt) -> None:
        try:
            model = _select_station_model(attempt.config)
            attempt.model = model.ref
            completion = await complete_prompt(model, attempt.brief)
        except CrucibleError as error:
            raise _convert_provider_error(error) from error
        usage = completion.usage
        attempt.record_text(completion.text)
        attempt.record_usage(usage, (usage.input + usage.output) / model.context_window, enforce_budget=False)
        if completion.truncated:
            raise AttemptError(
                "crash", "The reply was truncated.", remedy="Increase models.large.max_tokens."
            )


def _select_station_model(config: AttemptConfig) -> SelectedModel:
    if config.local_config is None:
        raise AttemptError("unsupported", "The `model` backend runs only on the operator's machine.")
    model = select_model(config.local_config, "large", config.station.model)
    if (effort := config.station.options.effort) is None:
        return model
    if effort not in (valid_efforts := get_args(ReasoningEffort)):
        raise AttemptError(
            "unsupported", f"options.effort={effort} is not one of: {', '.join(valid_efforts)}."
        )
    return replace(model, settings=model.settings.model_copy(update={"reasoning_effort": effort}))


def _convert_provider_error(error: CrucibleError) -> AttemptError:
    kinds = [kind for error_type, kind in _KINDS_BY_ERROR_TYPE.items() if isinstance(error, error_type)]
    delay_seconds = error.retry_after_seconds if isinstance(error, RateLimitError) else None
    reset_timestamp = time.time() + delay_seconds if delay_seconds else None
    return AttemptError(kinds[0] if kinds else "crash", error.cause, reset_timestamp, remedy=error.remedy)
