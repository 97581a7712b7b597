"""Chat echo latency and CPU use: idle, and with 8 stations that send 2,000 events per second in total.

Run: python -m benchmarks.chat_echo
"""

import json
import os
import random
import select
import statistics
import sys
import time

from benchmarks.measuring import create_temporary_environment, get_chat_processes
from tests.support.modelserver import ModelServer, Reply, ToolCall, build_scripted_policy
from tests.support.terminal import PseudoTerminal, encode_ctrl

STATION_COUNT, EVENTS_PER_SECOND, KEY_COUNT, CPU_SECONDS = 8, 2000, 300, 10
# Emits Claude Code's stream-json, and writes its event count to a file so that the actual rate is measured.
STATION_SOURCE = """
import json, sys, time
rate, sent = float(sys.argv[1]), 0
sys.stdin.readline()
start_time = time.monotonic()
count = open("sent", "w", buffering=1)
while True:
    while sent < (time.monotonic() - start_time) * rate:
        delta = {"type": "text_delta", "text": f"word{sent} " + "\\n" * (sent % 9 == 0)}
        print(json.dumps({"type": "stream_event", "event": {"delta": delta}}), flush=True)
        sent += 1
    count.seek(0)
    count.write(f"{sent}\\n")
    time.sleep(0.02)
"""


def drain_output(terminal, seconds, stop_marker=None):
    """Read without pyte, whose parsing time would be included in the measurement."""
    deadline, output = time.perf_counter() + seconds, b""
    while (remaining_seconds := deadline - time.perf_counter()) > 0 and not (
        stop_marker and stop_marker in output
    ):
        if select.select([terminal], [], [], remaining_seconds)[0]:
            output = output[-4:] + os.read(terminal.fileno(), 1 << 16)


def measure_echo_latency(terminal):
    """Return the median and 99th percentile of the time from a key press to its echo, in milliseconds."""
    latencies_ms, rng = [], random.Random(0)
    for index in range(KEY_COUNT):
        key = chr(0x430 + index % 30).encode()  # Cyrillic letters appear nowhere else on screen.
        start_time = time.perf_counter()
        os.write(terminal.fileno(), key)
        drain_output(terminal, 5, stop_marker=key)
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
        if index % 30 == 29:
            os.write(terminal.fileno(), encode_ctrl("u").encode())
        drain_output(terminal, rng.uniform(0.02, 0.06))
    return round(statistics.median(latencies_ms), 1), round(statistics.quantiles(latencies_ms, n=100)[-1], 1)


def measure_cpu_percent(environment, terminal):
    processes = get_chat_processes(environment, terminal)
    for process in processes:
        process.cpu_percent()
    drain_output(terminal, CPU_SECONDS)
    return round(sum(process.cpu_percent() for process in processes), 1)


def main():
    calls = [
        ToolCall("start_task", {"title": f"Task {index}", "goal": f"Goal {index}"})
        for index in range(STATION_COUNT)
    ]
    policy = build_scripted_policy(
        "Ready.", Reply(calls=calls), "Started.", when=lambda request: "start_task" in request.tools
    )
    with create_temporary_environment() as environment, ModelServer(policy) as server:
        environment.commit_files({"a.txt": "a\n"})
        environment.env["ANTHROPIC_API_KEY"] = "dummy-key"
        command = [sys.executable, "-Sc", STATION_SOURCE, str(EVENTS_PER_SECOND / STATION_COUNT)]
        environment.configure(
            providers={"anthropic": {"base_url": server.url}},
            stations={"build": {"backend": "claude", "command": command}},
            checks={"tests": "true"},
            limits={"jobs": STATION_COUNT},
        )

        def count_sent_events():
            return sum(int(file.read_text() or 0) for file in environment.home.rglob("sent"))

        with PseudoTerminal(environment, size=(120, 50)) as terminal:
            terminal.submit_line("Hello")
            terminal.wait_for_text(r"(?s)Ready.*What should be done")
            idle, idle_cpu = measure_echo_latency(terminal), measure_cpu_percent(environment, terminal)
            terminal.submit_line("Start")
            terminal.wait_until(lambda: terminal.text.count("┃   word") == STATION_COUNT)
            initial_count, start_time = count_sent_events(), time.monotonic()
            busy, busy_cpu = measure_echo_latency(terminal), measure_cpu_percent(environment, terminal)
            rate = (count_sent_events() - initial_count) / (time.monotonic() - start_time)
            terminal.process.terminate()
            terminal.wait_for_exit()
    result = {
        "idle": {"echo_ms_p50_p99": idle, "cpu_percent": idle_cpu},
        "busy": {"echo_ms_p50_p99": busy, "cpu_percent": busy_cpu, "events_per_second": round(rate)},
        "median_ratio": round(busy[0] / idle[0], 2),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
