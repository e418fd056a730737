"""As much of a W&B server as a run and a sweep's agent need, on the loopback address."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}  # by id
        self.down = lambda path: False
        self.agent_commands = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, {"history": [], "summary": {}})
            run.update({key: value for key, value in variables.items() if value})
            project = {"id": "p", "name": run.get("project"), "entity": {"id": "e", "name": "me"}}
            bucket = {"id": name, "name": name, "displayName": run.get("displayName")}
            return {"upsertBucket": {"bucket": bucket | {"project": project}, "inserted": True}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            commands, self.agent_commands = self.agent_commands, []
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        if re.search(r"\bviewer\b", query):
            return {"viewer": {"id": "u", "entity": "me", "username": "me", "flags": "{}"}}
        return {}

    def stream(self, name, body):
        run = self.runs[name]
        files = {key: value["content"] for key, value in body.get("files", {}).items()}
        run["history"] += map(json.loads, files.get("wandb-history.jsonl", []))
        for line in files.get("wandb-summary.json", []):
            run["summary"] = json.loads(line)
        if body.get("complete"):
            run["exit"] = body["exitcode"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        zipped = self.headers.get("Content-Encoding") == "gzip"
        body, answer = json.loads(gzip.decompress(content) if zipped else content), {}
        down = self.server.down(self.path)
        if not down and self.path.endswith("/graphql"):
            answer = {"data": self.server.graphql(body["query"], body.get("variables") or {})}
        elif not down and self.path.endswith("/file_stream"):
            self.server.stream(self.path.split("/")[-2], body)
        content = json.dumps(answer).encode()
        self.send_response(503 if down else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass
