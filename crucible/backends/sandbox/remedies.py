"""Tell the operator how to make the sandbox available on this machine."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

UNSANDBOXED_WARNING = (
    "Stations request permission for commands, and checks run with your privileges and can read your files."
)
_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install bubblewrap",
    "dnf": "sudo dnf install bubblewrap",
    "pacman": "sudo pacman -S bubblewrap",
    "zypper": "sudo zypper install bubblewrap",
    "apk": "sudo apk add bubblewrap",
}
_APPARMOR_REMEDY = """AppArmor restricts user namespaces, as on Ubuntu 24.04. Allow them for bubblewrap:
  sudo apt-get install apparmor-profiles
  sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/
  sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"""
# By a kernel parameter and the value with which it blocks bubblewrap.
_REMEDIES_BY_PARAMETER = {
    ("kernel/apparmor_restrict_unprivileged_userns", "1"): _APPARMOR_REMEDY,
    ("kernel/unprivileged_userns_clone", "0"): "Run: sudo sysctl -w kernel.unprivileged_userns_clone=1",
    ("user/max_user_namespaces", "0"): "Run: sudo sysctl -w user.max_user_namespaces=15000",
}
_CONTAINER_REMEDY = (
    "Allow user namespaces. In Docker, that takes --security-opt for each of seccomp=unconfined, "
    "apparmor=unconfined and systempaths=unconfined."
)


def find_sandbox_remedy(sysctl_directory: Path = Path("/proc/sys")) -> str:
    if sys.platform == "darwin":
        return "Start Crucible outside any other sandbox, because Seatbelt profiles cannot be nested."
    remedies = []
    if not shutil.which("bwrap"):
        commands = (f"Run: {command}" for name, command in _INSTALL_COMMANDS.items() if shutil.which(name))
        remedies.append(next(commands, "Install the package bubblewrap."))
    for (parameter, blocking_value), remedy in _REMEDIES_BY_PARAMETER.items():
        with suppress(OSError):
            if (sysctl_directory / parameter).read_text().strip() == blocking_value:
                remedies.append(remedy)
    return "\n".join(remedies) or _CONTAINER_REMEDY
