"""Reviews of existing commits, which deliver nothing."""

from crucible.engine.change_review.report import REPORT_COMMENT_PREFIX, ReviewReport
from crucible.engine.change_review.runner import run_nested_review, run_review
from crucible.engine.change_review.subject import ReviewSubject, open_review_subject
from crucible.engine.client.connection import EngineConnection

__all__ = ["REPORT_COMMENT_PREFIX", "ReviewClient", "ReviewReport", "ReviewSubject", "open_review_subject"]


class ReviewClient:
    def __init__(self, connection: EngineConnection, session_id: str | None) -> None:
        self._connection = connection
        self._session_id = session_id

    async def review_target(self, target: str, base: str = "") -> ReviewReport:
        """Review a range, a branch or a pull request, with the config of its base."""
        connection = self._connection
        return await run_nested_review(
            connection.resources, connection.options, target, base, self._session_id
        )

    async def review_subject(self, subject: ReviewSubject, route: str) -> ReviewReport:
        """Review `subject`. This must be a client of `subject.project`."""
        return await run_review(self._connection.engine, subject, route, self._session_id)
