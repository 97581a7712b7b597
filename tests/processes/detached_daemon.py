"""A descendant process that evades ordinary cleanup."""

import shlex
import sys
import uuid

import psutil

_DAEMON_SOURCE = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    if not os.fork():
        os.closerange(0, 3)
        open(sys.argv[1], "w").close()
        time.sleep(300)
    os._exit(0)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
"""


class DetachedDaemon:
    """A double-forked daemon that has its own session and an empty environment, and ignores SIGTERM."""

    def __init__(self, directory):
        self.ready_file = directory / f"ready-{uuid.uuid4().hex}"
        script_path = directory / "daemon_script.py"
        script_path.write_text(_DAEMON_SOURCE)
        self._argv = [sys.executable, "-S", str(script_path), str(self.ready_file)]
        self.command = f"env -i {shlex.join(self._argv)}"  # Exits after the daemon has started.

    def is_running(self):
        return any(process.info["cmdline"] == self._argv for process in psutil.process_iter(["cmdline"]))
