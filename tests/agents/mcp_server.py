"""An MCP server on standard input and output, with one tool that returns this program's argument."""

import json
import sys

TOOL = {
    "name": "ticket",
    "description": "Reads a ticket",
    "inputSchema": {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]},
    "annotations": {"readOnlyHint": True},
}


def answer(method, parameters):
    if method == "initialize":
        about = {"serverInfo": {"name": "tickets", "version": "1"}, "capabilities": {"tools": {}}}
        return {"result": about | {"protocolVersion": parameters["protocolVersion"]}}
    if method == "tools/list":
        return {"result": {"tools": [TOOL]}}
    if method == "tools/call" and parameters["arguments"] == {"number": 7}:
        return {"result": {"content": [{"type": "text", "text": sys.argv[1]}]}}
    return {"error": {"code": -32601, "message": f"cannot answer {method}"}}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        reply = answer(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
