import asyncio

from crucible.domain.events import Answer, OperatorMessage, Question, SupervisorMessage, ToolUsed
from crucible.ui.screens import show_transcript
from tests.ui.screens.driver import open_viewer


async def append_events(store, *events, session_id="s"):
    """Store `events` in one transaction, as another process would."""
    await store.write(lambda: [store.events.append(event, session_id) for event in events])


async def test_transcript_opens_at_end_and_supports_all_navigation_keys(client, store):
    await append_events(store, SupervisorMessage("\n".join(f"line {number:03}" for number in range(100))))
    async with open_viewer(show_transcript(client, "s")) as viewer:
        await viewer.wait_for_text("› line 099")
        for key, line_number in zip("kbugjfdG", (98, 78, 68, 0, 1, 21, 31, 99), strict=True):
            await viewer.send_keys(key, f"› line {line_number:03}")
        await viewer.send_keys("\t")
        await viewer.task


async def test_transcript_follows_its_session_until_scrolled_up(client, store):
    async with open_viewer(show_transcript(client, "s")) as viewer:
        await viewer.wait_for_text("No events yet")
        await append_events(store, OperatorMessage("other session"), session_id="other")
        await append_events(store, *(OperatorMessage(f"message {number}") for number in range(300)))
        await viewer.wait_for_text("300 events", "› ❯ message 299")
        await viewer.send_keys("gn", "› ❯ message 1\n")
        await append_events(store, OperatorMessage("late"))
        await viewer.wait_for_text("301 events", "message 1\n")


async def test_events_can_be_expanded_and_copied_in_full(client, store):
    long_text = "\n".join(f"row {number}" for number in range(40))
    await append_events(
        store,
        ToolUsed("1", "grep", "done", "three matches"),
        SupervisorMessage("**Bold**"),
        OperatorMessage(long_text),
    )
    async with open_viewer(show_transcript(client, "s")) as viewer:
        await viewer.wait_for_text("269 characters in total")
        await viewer.send_keys("c", "Copied 40 lines")
        assert viewer.clipboard_text == long_text
        await viewer.send_keys(" G", "row 39")
        await viewer.send_keys("gy", "Copied 1 line")
        assert viewer.clipboard_text == "**Bold**" and "three matches" not in viewer.text
        await viewer.send_keys("\x04g", "three matches", r"\d\d:\d\d:\d\d")


async def test_filter_matches_event_values_case_insensitively(client, store):
    await append_events(store, OperatorMessage("Über text"), SupervisorMessage("Something else"))
    async with open_viewer(show_transcript(client, "s")) as viewer:
        await viewer.send_keys("/über\r", "1 event ", "Über")
        await viewer.send_keys("\x1b", "2 events")
        await viewer.send_keys("/text\r", "1 event ")
        await viewer.send_keys("/ nowhere", "No items match")


async def test_control_sequences_are_stripped_and_paste_is_not_interpreted_as_keys(client, store):
    await append_events(
        store,
        SupervisorMessage("safe \x1b]0;title\x07\x1b[5mtext"),
        OperatorMessage("\x1b]52;c;aGk=\x07operator text"),
    )
    async with open_viewer(show_transcript(client, "s")) as viewer:
        await viewer.paste_text("q")
        await viewer.send_keys("\x04", "details", "safe text", "operator text")
        assert "\x1b]" not in viewer.raw_output and "\x1b[5m" not in viewer.raw_output


async def test_new_question_is_announced(client):
    async with open_viewer(show_transcript(client, "s")) as viewer:
        request = asyncio.create_task(
            client.bind_session("s").request_answer(Question(0, "permission", "Run make?"))
        )
        await viewer.wait_for_text("1 WAITING", "PERMISSION requires your answer: Run make")
        [question] = client.queries.list_open_questions()
        await client.bind_session("s").submit_answer(Answer(question.id))
        assert (await request).allow
        await viewer.wait_for_text("Approved +Run make")
        assert "WAITING" not in viewer.text


async def test_background_uses_theme_unless_transparent(environment, client):
    for transparent, background in ((False, "fafbfc"), (True, "default")):
        environment.configure(options={"tui": {"theme": "clean-room", "transparent": transparent}})
        await client.reload_config()
        async with open_viewer(show_transcript(client, "s")) as viewer:
            assert viewer.find_cell("No events").bg == background
