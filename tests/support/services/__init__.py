"""Loopback mocks of the GitHub, GitLab, Jira and Linear endpoints that Crucible calls, per their docs."""

from tests.support.services.github import GitHub
from tests.support.services.gitlab import GitLab
from tests.support.services.server import TOKEN
from tests.support.services.trackers import Jira, Linear

__all__ = ["TOKEN", "GitHub", "GitLab", "Jira", "Linear"]
