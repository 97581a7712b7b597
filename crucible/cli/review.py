"""`crucible review`."""

import click

from crucible.cli.options import (
    CliCommand,
    approve_option,
    budget_option,
    get_global_flags,
    json_option,
    quiet_option,
)
from crucible.cli.output import echo, echo_json, echo_warning
from crucible.errors import UntrustedError, UsageError
lazy from crucible.cli.engine_session import is_interactive_terminal, run_interruptibly, start_engine
lazy from crucible.engine.client import EngineOptions
lazy from crucible.engine.client.reviews import (
    REPORT_COMMENT_PREFIX,
    ReviewReport,
    ReviewSubject,
    open_review_subject,
)


@click.command(cls=CliCommand)
@click.argument("target", metavar="[RANGE|BRANCH|PULL_REQUEST]", default="")
@click.option(
    "--base", metavar="BRANCH", default="", help="Compare with BRANCH instead of the default branch."
)
@click.option("--route", metavar="NAME", default="standard", help="Use the judges of this route.")
@click.option("--comment", is_flag=True, help="Also post the report on the pull request.")
@approve_option
@budget_option
@quiet_option
@json_option
def review(
    target: str,
    base: str,
    route: str,
    comment: bool,
    approve: tuple[str, ...],
    budget: float | None,
    quiet: bool,
    as_json: bool,
) -> None:
    """Run the checks, test proof, risk signals and judges on existing commits. Nothing is delivered.

    The default is the current branch. A pull request is a number or a URL. The config comes from the base.
    The exit code is 0 if the review passes, and 1 if it fails.
    """

    async def run_review() -> tuple[ReviewSubject, ReviewReport]:
        options = EngineOptions(is_interactive_terminal(), approve, budget)
        async with open_review_subject(get_global_flags(), target, base) as subject:
            _validate_subject(subject, comment)
            async with start_engine(subject.project, options, quiet=quiet) as client:
                return subject, await client.reviews.review_subject(subject, route)

    subject, report = run_interruptibly(run_review())
    if as_json:
        echo_json(report.details)
    else:
        echo(report.text)
    if comment and subject.forge:
        subject.forge.post_comment(subject.pull_request_number, report.comment, REPORT_COMMENT_PREFIX)
        echo(f"Posted the report on {subject.forge.label}{subject.name}.", err=True)
    click.get_current_context().exit(0 if report.passed else 1)


def _validate_subject(subject: ReviewSubject, comment: bool) -> None:
    if comment and not subject.forge:
        raise UsageError("--comment requires a pull request.", "Pass its number or its URL.")
    for warning in subject.project.warnings:
        echo_warning(warning)
    if subject.project.untrusted:
        raise UntrustedError(
            f"{subject.project.untrusted[0].path}, as it is on {subject.base_name}, is not trusted.",
            "Review that version, then add --trust, or run `crucible trust` on that branch.",
        )
