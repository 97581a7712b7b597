"""Makes `cargo test` print each test's result. No variable overrides `--quiet`, so a shim removes it."""

import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

_SHIM_TEMPLATE = """\
#!/bin/sh
entry={directory}:
case $PATH in *"$entry"*) PATH=${{PATH%%"$entry"*}}${{PATH#*"$entry"}} ;; esac
for argument do
    case $argument in -* | +*) ;; *) break ;; esac
done
case $argument in test | t)
    export CARGO_TERM_QUIET=false
    for argument do
        shift
        case $argument in -q | --quiet | --format=terse) ;; *) set -- "$@" "$argument" ;; esac
    done
esac
exec cargo "$@"
"""


def install_cargo_shim(env: Mapping[str, str], directory: Path) -> dict[str, str]:
    """Create `directory` with the shim, and return the variables to add to `env`."""
    search_path = env.get("PATH", os.defpath)
    if not shutil.which("cargo", path=search_path):
        return {}
    directory.mkdir()
    (shim := directory / "cargo").write_text(_SHIM_TEMPLATE.format(directory=shlex.quote(str(directory))))
    shim.chmod(0o755)
    return {"PATH": f"{directory}{os.pathsep}{search_path}"}
