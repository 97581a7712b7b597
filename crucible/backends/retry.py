"""Run the attempts of one dispatch: restarts, fallback backends and rate limit waits."""

import asyncio
import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from crucible.backends.agents import load_backend
from crucible.backends.attempt import DispatchAttempt
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.base import Backend, InProcessBackend, SubprocessBackend
from crucible.backends.failure_classifier import AttemptError, classify_error, is_error_notice
from crucible.backends.launcher import ProcessLauncher
from crucible.backends.login_watch import LoginWatch
from crucible.backends.progress_reporter import ProgressReporter
from crucible.backends.requests import DispatchRequest, DispatchResult
from crucible.backends.resume_token import ResumeToken, parse_resume_token
from crucible.backends.watchdog import wait_until_idle
from crucible.domain.events import Activity
from crucible.processes import ChildProcess
from crucible.processes.resource_limits import ResourceLimitError, enforce_resource_limits
from crucible.prompts import load_prompt
from crucible.utils.concurrency import run_until_first_completes
from crucible.utils.hosts import describe_denied_hosts
from crucible.utils.text import format_code_block, truncate_to_line
from crucible.utils.time_format import format_duration
lazy from crucible.backends.failure_messages import build_dispatch_failure, format_local_time

_MAX_RESTARTS_BY_KIND = {"context": 3, "frozen": 1}  # For each backend.
_MAX_LOGIN_RESTARTS = 3
_FALLBACK_KINDS = (
    "not_installed",
    "not_logged_in",
    "unsupported",
    "rate_limit",
    "no_credit",
    "frozen",
    "crash",
)
_NON_RESUMABLE_KINDS = ("context", "looping", "frozen")
_INITIAL_BACKOFF_SECONDS = 30
_MAX_RETRIES_WITHOUT_PROGRESS = 4
_MAX_TOTAL_WAIT_SECONDS = 6 * 3600
_MAX_RESET_TIMESTAMP = 10**10  # A later value is treated as a parsing error.


class _RateLimitedBackend(NamedTuple):
    name: str
    config: AttemptConfig
    error: AttemptError
    result: DispatchResult


class RetryingDispatch:
    def __init__(
        self, request: DispatchRequest, launcher: ProcessLauncher, reporter: ProgressReporter
    ) -> None:
        self._request = request
        self._launcher = launcher
        self._reporter = reporter
        self._hand_off_reason = ""  # Set when the next process continues the work of a failed one.

    async def run_attempts(self, backend_configs: list[tuple[str, AttemptConfig]]) -> DispatchResult:
        """Try each backend in order. If all fail, retry the one whose rate limit resets first."""
        rate_limited: list[_RateLimitedBackend] = []
        causes: list[str] = []
        for next_index, (backend_name, config) in enumerate(backend_configs, 1):
            result, error = await self._run_backend(backend_name, config)
            if not (error and result.failure and error.kind in _FALLBACK_KINDS):
                return result
            if error.kind == "rate_limit":
                rate_limited.append(_RateLimitedBackend(backend_name, config, error, result))
            causes.append(result.failure.cause)
            if next_index < len(backend_configs):
                cause, fallback_name = truncate_to_line(causes[-1], 300), backend_configs[next_index][0]
                self._reporter.report_notice(f"{cause} Falling back to backend {fallback_name}.")
            elif not rate_limited:
                return replace(result, failure=replace(result.failure, cause="\n".join(causes)))
        earliest = min(rate_limited, key=lambda backend: backend.error.reset_timestamp or 0)
        return await self._retry_after_rate_limit(*earliest)

    async def _retry_after_rate_limit(
        self, backend_name: str, config: AttemptConfig, limit_error: AttemptError, result: DispatchResult
    ) -> DispatchResult:
        reporter = self._reporter
        retry_count = 0
        remaining_wait_seconds = float(_MAX_TOTAL_WAIT_SECONDS)
        while retry_count < _MAX_RETRIES_WITHOUT_PROGRESS:
            delay_seconds = _compute_retry_delay(limit_error.reset_timestamp, retry_count)
            remaining_wait_seconds -= delay_seconds
            if remaining_wait_seconds < 0:
                break
            title, retry_time = (
                load_backend(backend_name).title,
                format_local_time(time.time() + delay_seconds),
            )
            phrase = "until" if limit_error.reset_timestamp else "and will be retried at"
            text = f"{title} is rate limited {phrase} {retry_time} (in {format_duration(delay_seconds)})."
            reporter.report_activity(Activity("waiting", text))
            await reporter.wait_with_timers_paused(asyncio.sleep(delay_seconds))
            previous_tool_call_count = reporter.tool_call_count
            result, error = await self._run_backend(backend_name, config, result.resume_token)
            if error is None or error.kind != "rate_limit":
                break
            limit_error = error
            retry_count = 0 if reporter.tool_call_count > previous_tool_call_count else retry_count + 1
        return replace(result, usage=reporter.completed_usage)

    async def _run_backend(
        self, backend_name: str, config: AttemptConfig, interrupted_token: str | None = None
    ) -> tuple[DispatchResult, AttemptError | None]:
        """Run one backend, and restart it after a failed resume, a context overflow or an idle timeout.

        `interrupted_token` identifies a session of this dispatch that a rate limit interrupted.
        """
        request, reporter, backend = self._request, self._reporter, load_backend(backend_name)
        directory = config.environment.directory
        token = parse_resume_token(interrupted_token or request.resume_token, backend_name, directory)
        restart_counts: Counter[str] = Counter()
        while True:
            spent_usd = reporter.completed_usage.cost or 0
            budget_usd = None if request.budget_usd is None else request.budget_usd - spent_usd
            brief = await self._build_brief(
                is_resumed=token is not None, is_interrupted=bool(interrupted_token)
            )
            attempt_config = replace(config, budget_usd=budget_usd, brief=brief).apply_resume_token(token)
            attempt, login_watch = DispatchAttempt(attempt_config, reporter), LoginWatch(backend, config)
            error = await self._run_attempt(backend, attempt)
            if error is None:
                break
            can_restart = error.kind == "not_logged_in" and restart_counts[error.kind] < _MAX_LOGIN_RESTARTS
            if can_restart and await login_watch.wait_for_change():
                restart_counts[error.kind] += 1
                reporter.report_notice(f"The login of {backend.title} has changed. Restarting.")
                if attempt.session_id and reporter.tool_call_count:
                    token = ResumeToken(backend_name, directory, attempt.session_id, attempt.counters)
                    interrupted_token = str(token)
                continue
            if token and error.kind == "crash" and attempt.session_id is None:
                reporter.report_notice("Cannot resume the previous session. Restarting with the full brief.")
            elif error.kind in _MAX_RESTARTS_BY_KIND and isinstance(backend, SubprocessBackend):
                restart_counts[error.kind] += 1
                if restart_counts[error.kind] > _MAX_RESTARTS_BY_KIND[error.kind]:
                    break
                cause = build_dispatch_failure(error, backend, config.station_name).cause
                reporter.report_notice(f"{truncate_to_line(cause, 300)} Restarting in a new session.")
            else:
                break
            token = None
        resume_token = None
        if attempt.session_id and not (error and error.kind in _NON_RESUMABLE_KINDS):
            resume_token = str(ResumeToken(backend_name, directory, attempt.session_id, attempt.counters))
        failure = build_dispatch_failure(error, backend, config.station_name) if error else None
        if denied_hosts := attempt.denied_hosts:
            reporter.report_notice(denial := describe_denied_hosts(denied_hosts))
            failure = failure and replace(failure, cause=f"{failure.cause}\n{denial}")
        result = DispatchResult(
            backend_name,
            attempt.reply,
            failure=failure,
            model=truncate_to_line(attempt.model),
            usage=reporter.completed_usage,
            resume_token=resume_token,
            denied_hosts=denied_hosts,
        )
        return result, error

    async def _build_brief(self, *, is_resumed: bool, is_interrupted: bool) -> str:
        request, reporter = self._request, self._reporter
        if is_resumed:
            brief = request.follow_up or request.brief
            if is_interrupted:
                brief = load_prompt("briefs/go_on", brief=brief)
        else:
            brief = request.brief
            if request.station.skill:
                brief = load_prompt("briefs/skill", skill=request.station.skill, brief=brief)
            if reason := self._hand_off_reason:
                steps = "\n".join(f"- {step}" for step in reporter.recent_steps) or "No steps were recorded."
                diff = format_code_block(await reporter.callbacks.get_diff() or "(no changes)", "diff")
                brief = load_prompt("briefs/hand_off", brief=brief, why=reason, steps=steps, diff=diff)
        return "\n\n".join([brief, *(load_prompt("briefs/note", note=note) for note in reporter.notes)])

    async def _run_attempt(self, backend: Backend, attempt: DispatchAttempt) -> AttemptError | None:
        """Run `attempt` under the station's timeout, and return its error if it fails."""
        try:
            _validate_attempt_config(backend, attempt.config)
            await run_until_first_completes(self._invoke_backend(backend, attempt), self._enforce_timeout())
            if is_error_notice(attempt.reply):
                raise classify_error(attempt.reply)
        except AttemptError as error:
            timestamp = error.reset_timestamp
            if not (isinstance(timestamp, int | float) and 0 < timestamp < _MAX_RESET_TIMESTAMP):
                error.reset_timestamp = None
            if error.kind == "context":
                self._hand_off_reason = "exceeded its context window"
            elif error.kind == "frozen" or self._reporter.recent_steps:
                self._hand_off_reason = "was interrupted"
            return error
        finally:
            self._reporter.flush_stream()
            self._reporter.completed_usage += attempt.usage
        return None

    async def _invoke_backend(self, backend: Backend, attempt: DispatchAttempt) -> None:
        if isinstance(backend, InProcessBackend):
            return await backend.run_attempt(attempt)
        assert isinstance(backend, SubprocessBackend)
        try:
            async with self._launcher.spawn_agent(backend, attempt.config) as (process, attempt.env):
                child = process.child
                attempt.attach_egress_filter(process.egress)
                await run_until_first_completes(
                    backend.run_session(child, attempt),
                    self._enforce_idle_timeout(child, attempt),
                    enforce_resource_limits(child.pid, attempt.config.settings.limits),
                )
        except ResourceLimitError as error:
            raise AttemptError("resource_limit", f"It was {error}.") from error
        except OSError as error:
            raise AttemptError("crash", f"Cannot run the process: {error}") from error
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
            raise AttemptError("crash", f"The output has an unexpected format: {error!r}.") from error

    async def _enforce_idle_timeout(self, child: ChildProcess, attempt: DispatchAttempt) -> None:
        timeout_seconds, config = self._request.idle_timeout_seconds, attempt.config
        await wait_until_idle(
            child,
            timeout_seconds,
            watched_directory=None if config.is_plan_mode else config.environment.directory,
            # While an agent waits for its model, CPU use does not indicate progress.
            is_cpu_use_expected=lambda: attempt.session_id is None or bool(attempt.running_tools),
            is_paused=lambda: self._reporter.is_paused,
        )
        raise AttemptError("frozen", f"No activity was detected for {format_duration(timeout_seconds)}.")

    async def _enforce_timeout(self) -> None:
        timeout_seconds = self._request.station.timeout
        while (remaining_seconds := timeout_seconds - self._reporter.active_seconds) > 0:
            await asyncio.sleep(max(remaining_seconds, 0.05))
        setting = f"stations.{self._request.name}.timeout"
        raise AttemptError("timeout", f"The limit is {setting}={format_duration(timeout_seconds)}.")


def _compute_retry_delay(reset_timestamp: float | None, retry_count: int) -> float:
    """Return the seconds until the limit resets, or a backoff delay if that time is unknown or past."""
    delay_seconds = reset_timestamp - time.time() + 1 if reset_timestamp else 0
    return delay_seconds if delay_seconds > 0 else _INITIAL_BACKOFF_SECONDS * 2**retry_count


def _validate_attempt_config(backend: Backend, config: AttemptConfig) -> None:
    """Raise `AttemptError` if `backend` does not support a configured setting or no budget remains."""
    station = config.station
    configured = {
        "model": station.model,
        "skill": station.skill,
        "env": station.env,
        "mcp": config.mcp,
        "options.effort": station.options.effort,
        "options.max_turns": station.options.max_turns,
        "options.tools": station.options.tools is not None,
        "role=write": station.role == "write",
        "sandbox.network=false": config.is_offline and not config.is_plan_mode,
    }
    if unsupported := [setting for setting in backend.unsupported_settings if configured[setting]]:
        raise AttemptError("unsupported", f"Unsupported settings: {', '.join(unsupported)}.")
    if config.budget_usd is not None and config.budget_usd <= 0:
        raise AttemptError("budget")
