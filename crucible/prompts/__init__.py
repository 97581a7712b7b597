"""The prompts that Crucible sends to models, as Markdown templates. Station prompts are in `stations/`.

`supervisor/` has the supervisor's prompts, `briefs/` the sections of station briefs, `goals/` the goals of
tasks that Crucible creates, and `clients/` the instructions for agents that use `crucible mcp`.
"""

from functools import cache
from pathlib import Path
from string import Template


def load_prompt(name: str, **values: str) -> str:
    """Return the template `name` with its `$placeholders` replaced by `values`."""
    return _load_template(name).substitute(values).strip()


@cache
def _load_template(name: str) -> Template:
    return Template((Path(__file__).parent / f"{name}.md").read_text("utf-8"))
