"""Time from starting the program to its first echoed key, for Crucible and for Claude Code.

Run: python -m benchmarks.chat_start
"""

import json
import termios
import time

from benchmarks.measuring import CRUCIBLE, create_temporary_environment, measure_medians, print_ratio
from tests.support.agent_clis import DUMMY_API_KEY, install_agent_cli
from tests.support.modelserver import ModelServer, build_scripted_policy
from tests.support.terminal import PseudoTerminal

RUN_COUNT = 21


def time_first_echo(environment, command):
    """Send a key every 10 ms, with terminal echo disabled, until the program displays it."""
    start_time = time.perf_counter()
    with PseudoTerminal(environment, command=command) as terminal:
        modes = termios.tcgetattr(terminal)
        modes[3] &= ~termios.ECHO
        termios.tcsetattr(terminal, termios.TCSANOW, modes)
        while "ж".encode() not in terminal.raw_output:
            assert time.perf_counter() - start_time < 30, terminal.text
            terminal.send_keys("ж")
            terminal.read_output(0.01)
        elapsed_seconds = time.perf_counter() - start_time
        if command == CRUCIBLE:  # A server that is still loading would slow the next measurement.
            terminal.wait_for_text("anthropic/")
        terminal.process.terminate()
        terminal.wait_for_exit()
    environment.stop_background_processes()
    return elapsed_seconds


def main():
    with create_temporary_environment() as environment, ModelServer(build_scripted_policy("ok")) as server:
        environment.commit_files({"a.txt": "a\n"})
        install_agent_cli(environment, "claude", server.url)
        environment.configure(providers={"anthropic": {"base_url": server.url}})
        onboarded_settings = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [DUMMY_API_KEY], "rejected": []},
            "projects": {str(environment.repo): {"hasTrustDialogAccepted": True}},
        }
        (environment.home / ".claude.json").write_text(json.dumps(onboarded_settings))
        times = measure_medians(
            RUN_COUNT,
            crucible=lambda: time_first_echo(environment, CRUCIBLE),
            claude=lambda: time_first_echo(environment, ["claude"]),
        )
    print_ratio("Claude Code: start to first echoed key", times["claude"], times["claude"])
    print_ratio("crucible: the same", times["crucible"], times["claude"], 0.55)


if __name__ == "__main__":
    main()
