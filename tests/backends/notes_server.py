"""A minimal MCP server with one tool, which returns the NOTE environment variable."""

import json
import os
import sys

for line in sys.stdin:
    request = json.loads(line)
    results = {
        "initialize": {
            "protocolVersion": (request.get("params") or {}).get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "notes", "version": "1"},
        },
        "tools/list": {
            "tools": [{"name": "recall", "description": "Recall.", "inputSchema": {"type": "object"}}]
        },
        "tools/call": {"content": [{"type": "text", "text": os.environ["NOTE"]}]},
    }
    if "id" in request:
        error_body = {"error": {"code": -32601, "message": "Method not found"}}
        body = {"result": results[request["method"]]} if request["method"] in results else error_body
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
