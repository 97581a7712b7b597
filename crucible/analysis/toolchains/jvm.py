"""Detects Maven and Gradle projects."""

import posixpath

from crucible.analysis.toolchains.base import CheckCandidate, ProjectManifests, Toolchain, build_checks
from crucible.analysis.toolchains.commands.declared import DeclaredCommands

GRADLE_FILES = ("settings.gradle", "settings.gradle.kts", "build.gradle", "build.gradle.kts")


def detect_toolchain(manifests: ProjectManifests, declared: DeclaredCommands) -> Toolchain | None:
    """Run the verification phase if CI does, and never a later phase, which could install or deploy."""

    def has_ci_goal(program: str, *goals: str) -> bool:
        return any(
            posixpath.basename(step.command.argv[0]) in (program, f"{program}w")
            and not set(goals).isdisjoint(step.command.argv)
            for step in declared.ci_steps
        )

    has_maven, has_gradle = manifests.has_any_file("pom.xml"), manifests.has_any_file(*GRADLE_FILES)
    if has_gradle and (
        not has_maven or (manifests.has_any_file("gradlew") and not manifests.has_any_file("mvnw"))
    ):
        tool, program = "Gradle", "sh ./gradlew" if manifests.has_any_file("gradlew") else "gradle"
        goal = "check" if has_ci_goal("gradle", "check", "build") else "test"
        command = f"{program} --no-daemon --console=plain {goal}"
    elif has_maven:
        tool, program = "Maven", "sh ./mvnw" if manifests.has_any_file("mvnw") else "mvn"
        goal = "verify" if has_ci_goal("mvn", "verify", "install") else "test"
        command = f"{program} --batch-mode --no-transfer-progress {goal}"
    else:
        return None
    return Toolchain("Java", tool, build_checks([CheckCandidate("tests", command)]))
