from tests.support.terminal import TAB, encode_ctrl


def test_viewers_open_from_chat_and_restore_terminal(start_chat):
    terminal = start_chat()
    terminal.submit_line("Please fix add")
    terminal.wait_for_text("TASK +T-1 +Running")
    terminal.send_keys(encode_ctrl("t"))
    terminal.wait_for_text(r"(?s)TASKS.*T-1 Waiting")
    terminal.resize_window(130, 30)
    terminal.wait_for_text("│ T-1 Fix add")
    terminal.send_keys("s")
    terminal.wait_for_text("SHIP")
    terminal.send_keys("y")
    terminal.confirm_choice(lambda: "TASKS" in terminal.text)
    terminal.wait_for_text("T-1 Shipped")
    for key, title in ((TAB, "TRANSCRIPT"), (encode_ctrl("a"), "ARTIFACTS"), (encode_ctrl("e"), "EQUIPMENT")):
        terminal.send_keys("q")
        terminal.wait_until(lambda: not terminal.is_alternate_screen and "local/big" in terminal.text)
        terminal.send_keys(key)
        terminal.wait_for_text(title)
    assert terminal.full_text.count("Please fix add") == 1
    terminal.process.terminate()
    terminal.wait_for_exit()
    assert terminal.is_restored
