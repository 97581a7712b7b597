"""Chooses the setup command of a workspace, from the config or by detection."""

from crucible.config.project import Project
from crucible.execution.requests import SetupSpec
lazy from crucible.analysis.toolchains.detect import detect_project, detect_setup_inputs


def resolve_setup(project: Project) -> SetupSpec:
    """Detect a setup command only if the config sets neither a setup command nor any checks."""
    settings = project.config.workspace
    if settings.setup:
        input_patterns = detect_setup_inputs(project.rules_root, settings.setup, project.root)
        return SetupSpec(settings.setup, settings.copy_files, input_patterns=input_patterns)
    if settings.setup is not None or project.config.checks:
        return SetupSpec(settings.setup, settings.copy_files)
    return detect_setup(project)


def detect_setup(project: Project) -> SetupSpec:
    detected = detect_project(project.rules_root, project.root)
    copy_patterns = project.config.workspace.copy_files
    return SetupSpec(detected.setup, copy_patterns, is_detected=True, input_patterns=detected.setup_inputs)


def matches_settings(setup: SetupSpec, project: Project) -> bool:
    settings = project.config.workspace
    return setup.fingerprint == SetupSpec(settings.setup, settings.copy_files).fingerprint
