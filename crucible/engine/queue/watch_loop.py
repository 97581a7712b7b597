"""Processes the queue once or continuously, with optional scans and pull request polling."""

import asyncio
from collections.abc import Collection

from crucible.actions import SuggestedAction
from crucible.domain.events import Notice, QueueStopped
from crucible.domain.task import Task
from crucible.engine.queue.consumer import QueueConsumer
from crucible.engine.service import Engine
lazy from crucible.engine.queue.scanner import ProjectScanner

_IDLE_TIMEOUT_SECONDS = 10.0  # The interval between scans of an idle queue. A new task starts immediately.


async def process_queue(
    engine: Engine, lanes: Collection[str] = (), *, watch: bool = False, scan: bool = False
) -> list[Task]:
    """Return the tasks that determine the exit code. With `watch`, run until the budget is exhausted."""
    components = engine.get_components()
    if proposed_tasks := engine.resources.store.tasks.list_by_state(["proposed"]):
        await components.pull_requests.sync_merged_dependencies(proposed_tasks)
    if engine.workers:
        await engine.workers.wait_for_first_poll()
        await engine.workers.requeue_waiting_tasks()
    consumer, scanner = QueueConsumer(engine, lanes), ProjectScanner(engine) if scan else None

    def is_stopped_by_budget() -> bool:
        return engine.budget.is_exhausted() and (
            watch or any(task.state == "queued" for task in consumer.list_reported_tasks())
        )

    async def consume_queue() -> None:
        while True:
            if scanner:
                await scanner.queue_new_findings()
            has_run_tasks = await consumer.run_until_idle(_IDLE_TIMEOUT_SECONDS if watch else 0)
            if has_run_tasks and not is_stopped_by_budget():
                await components.recorder.publish(QueueStopped("drained"))
            if engine.budget.is_exhausted() or not watch:
                return

    async def poll_pull_requests() -> None:
        while True:
            await components.pull_requests.sync_pull_requests()
            await asyncio.sleep(components.pull_requests.poll_delay_seconds)

    if watch:
        await components.recorder.publish(Notice("Watching for tasks. Press Ctrl+C to stop."))
    loops = [asyncio.create_task(consume_queue())]
    if watch:
        loops.append(asyncio.create_task(poll_pull_requests()))
    if engine.workers:
        loops.append(asyncio.create_task(engine.workers.requeue_after_each_join()))
    try:
        await next(asyncio.as_completed(loops))
    finally:
        for loop in loops:
            loop.cancel()
        await asyncio.wait(loops)
    if is_stopped_by_budget():
        settings = " and ".join(engine.budget.list_exhausted_settings())
        text = f"The cost has reached the budget {settings}, so no more tasks were started."
        action = SuggestedAction("continue", purpose="To continue")
        await components.recorder.publish(Notice(text, "warning", (action,)))
        await components.recorder.publish(QueueStopped("budget"))
    return consumer.list_reported_tasks()
