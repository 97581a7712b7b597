"""A stdio MCP server whose tools simulate failures. At startup it appends its PID to the file argv[1]."""

import json
import os
import sys
import time
from pathlib import Path

with Path(sys.argv[1]).open("a") as pid_file:
    print(os.getpid(), file=pid_file)
while Path(f"{sys.argv[1]}.blocked").exists():
    time.sleep(0.02)
print("A banner that is not JSON.", flush=True)
tools = ["we ird/na.me", "we.ird na/me", "x" * 80, "crash", "hang", "ignore", "add_tool", "env"]


def send_message(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call_tool(name):
    if name == "crash":
        sys.exit("simulated crash")
    if name == "hang":
        time.sleep(600)
    if name == "add_tool":
        tools.append("added")
        send_message(method="notifications/tools/list_changed")
    return {"content": [{"type": "text", "text": json.dumps(dict(os.environ)) if name == "env" else name}]}


for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params") or {}
    if "id" not in request or params.get("name") == "ignore":
        continue
    match request["method"]:
        case "initialize":
            info = {"capabilities": {"tools": {}}, "serverInfo": {"name": "faulty", "version": "1"}}
            send_message(id=request["id"], result={"protocolVersion": params["protocolVersion"], **info})
        case "tools/list":
            start = int(params.get("cursor") or 0)
            page = [{"name": name, "inputSchema": {"type": "object"}} for name in tools[start : start + 3]]
            pagination = {"nextCursor": str(start + 3)} if tools[start + 3 :] else {}
            send_message(id=request["id"], result={"tools": page, **pagination})
        case "tools/call":
            send_message(id=request["id"], result=call_tool(params["name"]))
        case _:
            send_message(id=request["id"], error={"code": -32601, "message": "Method not found"})
