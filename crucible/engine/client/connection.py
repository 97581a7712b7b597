"""The state that all clients of one in-process engine share."""

from crucible.config.project import Project
from crucible.engine.resources import EngineOptions, ProjectResources
from crucible.engine.task_creation import TaskCreator
from crucible.utils.concurrency import run_in_thread
lazy from crucible.engine.service import Engine
lazy from crucible.execution.executor import Executor


class EngineConnection:
    def __init__(self, project: Project, options: EngineOptions, executor: Executor | None) -> None:
        self.resources = ProjectResources(project)
        self.creator = TaskCreator(self.resources)
        self.options = options
        self._executor = executor
        self._engine: Engine | None = None

    @property
    def engine(self) -> Engine:
        assert self._engine is not None, "This command needs `async with client`."
        return self._engine

    async def reload_config(self) -> None:
        if self._engine:
            await self._engine.scheduler.reload_config()
        else:  # Nothing runs, so an untrusted config is ignored, as it is at startup.
            await self.resources.active_config.reload(require_trust=False)

    async def start_engine(self) -> None:
        """Construct the engine in a thread, because importing it and detecting checks would delay input."""

        def create_engine() -> Engine:
            self.resources.project.require_trust()
            self.resources.active_config.resolve()
            return Engine(self.resources, self.options, self.creator, self._executor)

        self._engine = await run_in_thread(create_engine)
        await self._engine.__aenter__()
