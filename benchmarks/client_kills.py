"""Sends SIGKILL to the chat's client at random times during tasks, and attaches again after each.

It checks that no dispatch or supervisor call is repeated, and that each event is shown exactly once. Every
third round also kills a client while it attaches.
Run: python -m benchmarks.client_kills [ROUND_COUNT [MAX_DELAY_SECONDS]]
"""

import random
import sys

from benchmarks.measuring import create_temporary_environment
from tests.support.modelserver import ModelServer
from tests.support.scripted_project import ScriptedProject
from tests.ui.client_kills import reply_to_round, run_kill_rounds


def main(round_count=50, max_delay_seconds=2):
    with create_temporary_environment() as environment, ModelServer(reply_to_round) as server:
        models = [{"id": "big", "context_window": 1_000_000}]
        provider = {"type": "openai-compat", "base_url": f"{server.url}/v1", "models": models}
        environment.configure(providers={"local": provider})
        run_kill_rounds(ScriptedProject(environment), server, round_count, random.Random(), max_delay_seconds)
    print(f"{round_count} rounds: no dispatch was repeated, and each event was shown once.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
