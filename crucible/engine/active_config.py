"""The config that the engine currently uses."""

from crucible.config.project import Project, load_project
from crucible.config.schema import Config
from crucible.utils.concurrency import run_in_thread
lazy from crucible.analysis.toolchains.detect import detect_checks


def resolve_effective_config(project: Project) -> Config:
    """Add detected checks. They come from the operator's checkout, so a change cannot edit its own rules."""
    config = project.config
    if config.checks:
        return config
    return config.model_copy(update={"checks": detect_checks(project.rules_root, project.root)})


class ActiveConfig:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._config: Config | None = None

    @property
    def config(self) -> Config:
        return self._config or self.resolve()

    def resolve(self) -> Config:
        """Compute the effective config. This is deferred until needed, because detecting checks runs git."""
        self._config = resolve_effective_config(self.project)
        return self._config

    async def reload(self, *, require_trust: bool = True) -> None:
        """Read the config files again. If they are invalid or untrusted, raise and keep the old config."""
        project = await run_in_thread(load_project, self.project.flags, self.project.base_rules)
        if require_trust:
            project.require_trust()
        config = await run_in_thread(resolve_effective_config, project)
        if (project, config) != (self.project, self._config):
            self.project, self._config = project, config
