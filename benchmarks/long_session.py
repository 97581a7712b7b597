"""The time between two of the supervisor's calls, early and late in a session of 200 dispatches.

Run: python -m benchmarks.long_session
"""

import statistics
import time
from itertools import pairwise

from benchmarks.measuring import CRUCIBLE, create_temporary_environment, print_ratio, time_command
from tests.supervisor.conversation_harness import configure_mock_models, make_tool_call, make_tool_reply
from tests.support.modelserver import ModelServer

DISPATCH_COUNT, CONTEXT_WINDOW_TOKENS = 200, 32_000
REPORT = "The module is in order, and here is why. " * 40


def main():
    arrival_times = []

    def respond_to_request(request):
        if not request.tools:
            return REPORT
        arrival_times.append(time.perf_counter())
        number = len(arrival_times)
        return (
            make_tool_reply(make_tool_call("audit", brief=f"Audit module {number}."))
            if number <= DISPATCH_COUNT
            else "Done."
        )

    with create_temporary_environment() as environment, ModelServer(respond_to_request) as server:
        environment.commit_files({"README.md": "Hello\n"})
        configure_mock_models(environment, server, window=CONTEXT_WINDOW_TOKENS)
        environment.configure(
            stations={"audit": {"backend": "model", "prompt": "Audit it.", "options": {"mode": "plan"}}}
        )
        time_command(environment, [*CRUCIBLE, "run", "Audit every module."])
    intervals = [later - earlier for earlier, later in pairwise(arrival_times)]
    assert len(intervals) == DISPATCH_COUNT
    early, late = statistics.median(intervals[10:30]), statistics.median(intervals[-20:])
    print_ratio("the last 20 calls, against the 11th to 30th", late, early, 1.5)


if __name__ == "__main__":
    main()
