"""The demo's scripted coding agent. Usage: `agent.py STATION DELAY_SECONDS`."""

import subprocess
import sys
import time
import tomllib
from pathlib import Path


def main(station: str, delay_seconds: float) -> None:
    sys.stdin.read()
    time.sleep(delay_seconds)  # Gives the user time to read the progress output.
    script = tomllib.loads(Path(__file__).with_name("script.toml").read_text("utf-8"))
    source_path, test_path = Path("bill.py"), Path("test_bill.py")
    source = source_path.read_text()
    step = next(step for step in script["stations"][station] if step["match"] in source)
    reply = step["reply"]
    if "replacement" in step:
        source_path.write_text(source.replace(step["match"], step["replacement"]))
    if "new_test" in step:
        test_path.write_text(test_path.read_text() + step["new_test"])
    if "python_arguments" in step:
        output = subprocess.check_output([sys.executable, "-B", *step["python_arguments"]], text=True)
        reply = reply.replace("OUTPUT", output.strip())
    print(reply)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
