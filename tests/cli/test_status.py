from tests.cli.invocation import invoke_cli


def test_question_is_printed_once_and_explicit_title_is_preserved(environment):
    invoke_cli("task", "add", "--ask", "Which region?")
    invoke_cli("task", "add", "--ask", "Which port?", "--title", "Choose the port")
    environment.run_crucible("work", "-q")

    output = invoke_cli("status").stdout

    assert "  T-1  Which region?\n       To answer, run: crucible task answer T-1 TEXT\n" in output
    assert "  T-2  Choose the port\n       Which port?\n" in output
