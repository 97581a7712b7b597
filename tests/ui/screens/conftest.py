from dataclasses import replace

import pytest

from crucible.config.task_spec import TaskSpec
from crucible.domain.events import TaskChanged
from crucible.domain.task import Task, TaskChange


@pytest.fixture
async def client(scripted_project):
    async with scripted_project.create_client(interactive=True) as client:
        yield client


@pytest.fixture
def create_task_from_checkout(environment, client, store):
    """Return a function that creates a task whose change is the checkout's uncommitted change."""

    async def create_task(**spec_fields):
        base = environment.run_git("rev-parse", "HEAD")
        base_tree = environment.run_git("rev-parse", "HEAD^{tree}")
        environment.run_git("add", "-A")
        tree = environment.run_git("write-tree")
        files = client.queries.repository.list_changes(base_tree, tree)
        change = TaskChange(str(environment.repo), base, base_tree, base, tree, files)
        task = Task("", TaskSpec(goal="Change it.", **spec_fields), change=change)
        return (await store.write(store.tasks.add, [task]))[0]

    return create_task


@pytest.fixture
def update_task(store):
    """Return a function that updates a task and stores its event, as another process would."""

    def save_task(task_id, **fields):
        task = store.tasks.save(replace(store.tasks.get(task_id), **fields))
        store.events.append(TaskChanged(task.title, task.state, task.reason, task_id=task.id))

    return lambda task_id, **fields: store.write(save_task, task_id, **fields)
