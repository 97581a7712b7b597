"""Classify an agent's error message, and parse the reset time of a rate limit from it."""

import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from crucible.backends.requests import DispatchFailureKind
from crucible.providers.response_patterns import (
    CONTEXT_OVERFLOW_PATTERN,
    EXPIRED_LOGIN_PATTERN,
    INVALID_API_KEY_PATTERN,
    NO_CREDIT_PATTERN,
)


class AttemptError(Exception):
    """Ends one attempt of a dispatch. `summary` and `remedy` override the default messages for `kind`."""

    def __init__(
        self,
        kind: DispatchFailureKind,
        detail: str = "",
        reset_timestamp: float | None = None,
        *,
        remedy: str = "",
        summary: str = "",
    ) -> None:
        super().__init__(kind, detail)
        self.kind = kind
        self.detail = detail
        self.summary = summary
        self.remedy = remedy
        self.reset_timestamp = reset_timestamp  # The Unix time at which a rate limit resets.


# The order matters: providers report exhausted credit with the HTTP status of a rate limit.
_PATTERNS_BY_KIND: dict[DispatchFailureKind, str] = {
    "no_credit": rf"{NO_CREDIT_PATTERN}|check your plan and billing(?!.*(retry in|per.?minute|per.?day))",
    "context": CONTEXT_OVERFLOW_PATTERN,
    "rate_limit": r"rate.?limit|usage.?limit|(hit|reached) your [\w -]{0,20}limit|limit reached"
    r"|too many requests|resource.exhausted|exhausted your|(?<!disk )quota",
    "not_logged_in": r"not (logged|signed) in|unauthori[sz]ed|unauthenticated|run /login"
    r"|failed to authenticate|could not be refreshed|token refresh failed|sign in again|invalid_grant"
    rf"|authenticat\w+.(failed|required|error)|no authentication|{INVALID_API_KEY_PATTERN}"
    rf"|{EXPIRED_LOGIN_PATTERN}",
}
_KINDS_BY_HTTP_STATUS: dict[int | None, DispatchFailureKind] = {
    401: "not_logged_in",
    402: "no_credit",
    429: "rate_limit",
}
# Errors that a CLI prints instead of a reply. Strict, because a real reply can discuss rate limits.
_ERROR_NOTICE_PATTERN = re.compile(
    r"((api )?error: )?((claude( ai)? )?(usage|weekly|session|\d+-hour) limit (reached|exceeded)(?! [a-z])"
    r"|you('ve|’ve| have) (hit|reached|exceeded) your [\w -]{0,20}(limit|quota)"
    r"|(your )?credit balance is too low|not logged in ·|invalid api key ·)|api error: \d{3}",
    re.IGNORECASE,
)
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PATTERN = r"(\d{1,6}(?:\.\d+)?) ?(ms|[smhd])[a-z]*"
_RETRY_DELAY_PATTERN = rf"(?:again|retry|resets?) (?:in|after) ((?:{_DURATION_PATTERN},? ?(?:and )?)+)"
_RESET_TIME_PATTERN = r"(?:resets?|again)(?: at)? (1[0-2]|0?\d)(?::([0-5]\d))? ?([ap])m(?: \(([\w/+-]+)\))?"


def classify_error(message: str, http_status: int | None = None) -> AttemptError:
    """Classify an error by `message`, or by `http_status` if no pattern matches. The default is `crash`."""
    message = message[-4000:].strip()
    kinds = (kind for kind, pattern in _PATTERNS_BY_KIND.items() if re.search(pattern, message, re.I | re.S))
    kind = next(kinds, None) or _KINDS_BY_HTTP_STATUS.get(http_status, "crash")
    return AttemptError(kind, message, parse_reset_timestamp(message, datetime.now().astimezone()))


def classify_exit(exit_code: int, stderr: str) -> AttemptError:
    """Classify a process exit by the last lines of `stderr`. Earlier lines may be unrelated warnings."""
    lines = stderr.strip().splitlines()
    error = classify_error("\n".join(lines[-3:]))
    if error.kind != "crash":
        return error
    return AttemptError("crash", "\n".join([f"The process exited with code {exit_code}.", *lines[-20:]]))


def is_error_notice(reply: str) -> bool:
    return len(reply) < 500 and bool(_ERROR_NOTICE_PATTERN.match(reply.strip()))


def parse_reset_timestamp(message: str, now: datetime) -> float | None:
    """Return the Unix time that `message` specifies as a timestamp, a delay or a time of day."""
    text = message.lower()
    if timestamp_match := re.search(r"\|(\d{10})\b", text):
        return float(timestamp_match[1])
    if delay_match := re.search(_RETRY_DELAY_PATTERN, text):
        durations = re.findall(_DURATION_PATTERN, delay_match[1])
        return now.timestamp() + sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in durations)
    if time_match := re.search(_RESET_TIME_PATTERN, message, re.IGNORECASE):
        hour, minute, meridiem, zone_name = time_match.groups()
        try:
            now = now.astimezone(ZoneInfo(zone_name)) if zone_name else now
        except ZoneInfoNotFoundError, ValueError, OSError:
            return None
        hour_of_day = int(hour) % 12 + (12 if meridiem.lower() == "p" else 0)
        reset_time = now.replace(hour=hour_of_day, minute=int(minute or 0), second=0, microsecond=0)
        if reset_time <= now - timedelta(minutes=5):
            reset_time += timedelta(days=1)
        return reset_time.timestamp()
    return None
