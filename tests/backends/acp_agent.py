"""An agent built on the ACP SDK, which validates every message. It replies with its settings and prompt."""

import asyncio
import json

import acp
from acp import schema

# Each value is the option's category, followed by its valid values.
CONFIG_OPTIONS = {"model": ("model", "small", "large"), "effort": ("thought_level", "low", "high")}


class EchoAgent:
    def on_connect(self, client):
        self.client = client
        self.settings = {name: default for name, (_, default, _) in CONFIG_OPTIONS.items()}

    def build_config_options(self):
        return [
            {
                "type": "select",
                "id": name,
                "name": name,
                "category": category,
                "currentValue": self.settings[name],
                "options": [{"value": value, "name": value} for value in values],
            }
            for name, (category, *values) in CONFIG_OPTIONS.items()
        ]

    async def initialize(self, protocol_version, **_):
        return schema.InitializeResponse(protocol_version=protocol_version)

    async def new_session(self, mcp_servers, **_):
        self.settings["mcp"] = [server.name for server in mcp_servers]
        return schema.NewSessionResponse(session_id="session-1", config_options=self.build_config_options())

    async def set_config_option(self, config_id, value, **_):
        self.settings[config_id] = value
        return schema.SetSessionConfigOptionResponse(config_options=self.build_config_options())

    async def prompt(self, prompt, session_id, **_):
        reply = json.dumps({**self.settings, "prompt": prompt[0].text})
        chunks = (
            (schema.AgentThoughtChunk, "agent_thought_chunk", "Hmm.\n"),
            (schema.AgentMessageChunk, "agent_message_chunk", reply),
        )
        for chunk_type, update_name, text in chunks:
            content = schema.TextContentBlock(type="text", text=text)
            update = chunk_type(session_update=update_name, content=content)
            await self.client.session_update(session_id=session_id, update=update)
        return schema.PromptResponse(stop_reason="end_turn")


asyncio.run(acp.run_agent(EchoAgent()))
