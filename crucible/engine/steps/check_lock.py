"""A readers-writer lock across a project's processes, which lets one check run while no other does."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from crucible.config.project import Project
from crucible.engine.task_locks import get_project_lock
from crucible.utils.concurrency import acquire_lock


@asynccontextmanager
async def lock_checks(project: Project, *, is_exclusive: bool = False) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        # An exclusive waiter holds the entry lock, so that later checks cannot starve it.
        async with acquire_lock(get_project_lock(project, "checks-entry")):
            lock = get_project_lock(project, "checks", is_shared=not is_exclusive)
            await stack.enter_async_context(acquire_lock(lock))
        yield
