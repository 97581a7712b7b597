import shutil

from crucible.config.known_projects import record_project_use
from crucible.config.project import Flags, load_project
from tests.supervisor.conversation_harness import ConversationHarness


async def test_project_is_listed_from_first_use_until_deletion(environment, server):
    assert environment.run_json("projects") == []
    other = environment.root / "other"
    other.mkdir()
    record_project_use(load_project(Flags(cwd=other)))
    await ConversationHarness(environment, server).run_turn()
    assert [project["path"] for project in environment.run_json("projects")] == [
        str(environment.repo),
        str(other),
    ]
    shutil.rmtree(other)
    output = environment.run_crucible("projects").stdout
    assert str(environment.data_dir) in output and str(other) not in output
