"""A hub served on this machine. Its attributes say what it holds and how it misbehaves."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_onlyforthetests"


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, unquote(path)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", TOKEN):
            self.reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        elif path == "/api/whoami-v2":
            account = {"name": "me", "auth": {"accessToken": {"displayName": "test", "role": "read"}}}
            self.reply(200, {}, json.dumps(account).encode())
        elif path.startswith("/api/models/"):
            repo = unquote(path).removeprefix("/api/models/").removesuffix("/revision/main").replace("/revision/", "@")
            listed = [{"rfilename": name, "size": len(body)} for (at, name), body in hub.files.items() if at == repo]
            body = json.dumps({"id": repo, "sha": hub.commit_of(repo), "siblings": listed}).encode()
            self.reply(*(200, {}, body) if listed else (404, {"X-Error-Code": "RepoNotFound"}))
        elif parts := re.fullmatch("/(.*)/resolve/([^/]*)/(.*)", path):
            self.file(*map(unquote, parts.groups()), bool(token))
        else:
            hub.strays.append(path)
            self.reply(404, {})

    def file(self, repo, revision, name, has_token):
        hub = self.server
        branches = {hub.commit_of(at): at for at, _ in hub.files}
        at = branches.get(revision, repo if revision == "main" else f"{repo}@{revision}")
        if (body := hub.files.get((at, name))) is None:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if hub.refusal:
            return self.reply(*hub.refusal)
        if repo in hub.gated and not has_token:
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0]) * hub.takes_ranges
        headers = {"X-Repo-Commit": hub.commit_of(at), "ETag": f'"{hashlib.sha256(body).hexdigest()}"'} | hub.headers
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        if self.command == "GET":
            hub.starts.append(start)
        return self.reply(206 if start else 200, headers, body[start:], hub.spoil)

    def reply(self, status, headers, body=b"", spoil=bytes):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client that has cancelled.
                sent = spoil(body)
                for part in [sent] if isinstance(sent, bytes) else sent:
                    self.wfile.write(part)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.files, self.gated, self.headers, self.takes_ranges, self.commits = {}, set(), {}, True, 0
        self.requests, self.starts, self.strays = [], [], []
        self.refusal = None
        """A status and headers to answer every file with."""
        self.spoil = bytes
        """From a file's bytes to those that are sent, whole or in parts."""

    def commit_of(self, repo):
        return hashlib.sha1(f"{repo} {self.commits}".encode()).hexdigest()

    def serve_folder(self, repo, folder):
        self.files |= {(repo, path.relative_to(folder).as_posix()): path.read_bytes() for path in folder.rglob("*.*")}

    def trickle(self, body):
        """A `spoil`: half of a large file, and then a byte now and then until `spoil` is changed."""
        sent = len(body) // 2 if len(body) > 100_000 else len(body)
        yield body[:sent]
        while self.spoil == self.trickle and sent < len(body) and not threading.Event().wait(0.05):
            yield body[sent : sent + 1]
            sent += 1
        yield body[sent:]


@contextmanager
def serving_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        yield hub
        hub.spoil = bytes
        hub.shutdown()
