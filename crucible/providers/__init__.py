"""Clients for model providers, MCP servers and language servers. Each SDK is imported on first use."""
