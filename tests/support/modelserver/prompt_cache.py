"""Anthropic's prompt cache: a breakpoint stores its prefix, and looks back 20 blocks for a stored one."""

import hashlib
import json

from crucible.utils.json import Json
from tests.support.modelserver.types import Request, Usage

_LOOKBACK_BLOCKS = 20


def list_prompt_blocks(body: Json) -> list[Json]:
    """Return the blocks of a request in the order in which they are cached."""
    contents = [body.get("tools") or [], body.get("system") or []]
    contents += [message["content"] for message in body["messages"]]
    return [*([{"text": content}] if isinstance(content, str) else content) for content in contents]


class PromptCache:
    def __init__(self) -> None:
        self._stored_digests: set[str] = set()

    def compute_usage(self, request: Request) -> Usage:
        """Return the usage of `request`, and store the prefix at each of its breakpoints."""
        prefix_hash, token_count = hashlib.sha256(request.model.encode()), 0
        prefixes: list[tuple[str, int]] = []
        breakpoint_indexes = []
        for index, block in enumerate(list_prompt_blocks(request.raw)):
            data = json.dumps({key: value for key, value in block.items() if key != "cache_control"}).encode()
            prefix_hash.update(data)
            token_count += len(data) // 4
            prefixes.append((prefix_hash.hexdigest(), token_count))
            if "cache_control" in block:
                breakpoint_indexes.append(index)
        candidates = [*prefixes[: index + 1][-_LOOKBACK_BLOCKS:] for index in breakpoint_indexes]
        read_tokens = max(
            (count for digest, count in candidates if digest in self._stored_digests), default=0
        )
        self._stored_digests |= {prefixes[index][0] for index in breakpoint_indexes}
        written_tokens = candidates[-1][1] - read_tokens if candidates else 0
        return Usage(token_count, cached=read_tokens, cache_written=written_tokens)
