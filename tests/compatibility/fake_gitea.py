"""The Gitea endpoints needed to open and poll a pull request, served on loopback."""

import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_fake_gitea(project, pull_request_states):
    """Make the project's `origin` a Gitea repository.

    `pull_request_states` maps a pull request number to "open", "closed" or "merged". New ones are added.
    """

    def build_pull_request(number):
        state = pull_request_states[number]
        branch = {"ref": "main", "sha": "0" * 40, "repo_id": 1}
        return {
            "number": number,
            "html_url": f"https://git.example.com/acme/tool/pulls/{number}",
            "state": "open" if state == "open" else "closed",
            "merged": state == "merged",
            "head": branch,
            "base": branch,
        }

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            if not self.path.startswith("/api/"):  # `git fetch`, over the dumb HTTP protocol.
                super().do_GET()
            elif name.isdigit():
                self.send_json(build_pull_request(int(name)))
            else:
                self.send_json({"statuses": []} if name == "status" else [])

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            number = len(pull_request_states) + 1
            pull_request_states[number] = "open"
            self.send_json(build_pull_request(number))

        def send_json(self, value):
            body = json.dumps(value).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=project.root / "forge")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        bare_repository = project.root / "forge/acme/tool.git"
        project.run_git("init", "--quiet", "--bare", bare_repository)
        project.run_git("-C", bare_repository, "config", "receive.updateServerInfo", "true")
        project.run_git("remote", "add", "origin", f"{url}/acme/tool.git")
        project.run_git("remote", "set-url", "--push", "origin", bare_repository)
        project.run_git("push", "--quiet", "--all", "origin")
        project.configure(
            delivery={"mode": "merge", "forge": "gitea", "forge_url": url, "token": "dummy-token"}
        )
        try:
            yield
        finally:
            server.shutdown()
            project.run_git("remote", "remove", "origin")
            project.configure(delivery={"mode": "merge"})
