"""The settings of a check."""

import posixpath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from crucible.config.base import Duration, Globs, Identifier, SettingsModel


def _normalize_relative_directory(path: str) -> str:
    if path.startswith(("/", "~")) or "\\" in path or "\0" in path:
        raise ValueError("should be a relative path with forward slashes")
    return posixpath.normpath(path)


class Check(SettingsModel):
    command: str = Field("", description="The shell command. The check passes if it exits with code 0.")
    timeout: Duration = Field(1800, description="The check fails if it runs longer than this duration.")
    required: bool = Field(True, description="If false, a failure is reported but does not block delivery.")
    allow_base_failure: bool = Field(
        False, description="If true, a failure does not block when the base fails with the same output."
    )
    paths: Globs = Field(
        (), description="If set, the check runs only when a changed path matches one of these globs."
    )
    env: dict[str, str] = Field({}, description="Environment variables to add to the check's process.")
    cwd: Annotated[str, AfterValidator(_normalize_relative_directory)] = Field(
        ".", description="The working directory, relative to the config file that defines the check."
    )
    kind: Literal["test", "static"] | None = Field(
        None, description="`static` for a linter or type checker. By default, inferred from the command."
    )
    junit_xml: Annotated[str, Field(min_length=1), AfterValidator(_normalize_relative_directory)] | None = (
        Field(
            None, description="A glob, relative to `cwd`, of the JUnit XML reports that the command writes."
        )
    )
    pool: Identifier | None = Field(
        None, description="The pool of workers that runs the check. Defaults to `workers.pool`."
    )


def _expand_check_shorthand(value: Any) -> Any:
    return {"command": value} if isinstance(value, str) else value


CheckOrCommand = Annotated[
    Check, BeforeValidator(_expand_check_shorthand, json_schema_input_type=Check | str)
]
