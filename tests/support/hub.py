"""A hub served on this machine. Its attributes say what it holds and how it misbehaves."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

TOKEN = "hf_onlyforthetests"


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, unquote(path)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        hub.tokens.add(token)
        if hub.interrupt(self):
            return
        if token not in ("", TOKEN):
            self.reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        elif path == "/api/whoami-v2":
            account = {"name": "me", "auth": {"accessToken": {"displayName": "test", "role": "read"}}}
            self.reply(200, {}, json.dumps(account).encode())
        elif path.startswith("/api/models/"):
            repo, _, revision = unquote(path).removeprefix("/api/models/").partition("/revision/")
            commit, files = hub.tree(repo, revision or "main")
            listed = [{"rfilename": name, "size": len(body)} for name, body in files.items()]
            body = json.dumps({"id": repo, "sha": commit, "siblings": listed}).encode()
            self.reply(*(200, {}, body) if listed else (404, {"X-Error-Code": "RepoNotFound"}))
        elif parts := re.fullmatch("/(.*)/resolve/([^/]*)/(.*)", path):
            self.file(*map(unquote, parts.groups()), bool(token))
        else:
            hub.strays.append(path)
            self.reply(404, {})

    def file(self, repo, revision, name, has_token):
        hub = self.server
        commit, files = hub.tree(repo, revision)
        if (body := files.get(name)) is None:
            return self.reply(404, {"X-Error-Code": "EntryNotFound" if files else "RepoNotFound"})
        if hub.refusal:
            return self.reply(*hub.refusal)
        if repo in hub.gated and not has_token:
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if hub.takes_ranges else None
        start = int(asked[1]) if asked else 0
        stop = min(int(asked[2]) + 1, len(body)) if asked and asked[2] else len(body)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'} | hub.headers
        if asked:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
        if self.command == "GET":
            hub.starts.append(start)
        return self.reply(206 if asked else 200, headers, body[start:stop], hub.spoil)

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
        self.files = {}
        """By repository and name. A branch other than main is written repository@branch."""
        self.history = []
        """`files`, as they were at each earlier commit."""
        self.gated = set()
        self.headers = {}
        self.takes_ranges = True
        self.requests = []
        self.starts = []
        self.strays = []
        self.tokens = set()
        self.interrupt = lambda handler: False
        """Sees each request first, and returns whether it has dealt with it."""
        self.refusal = None
        """A status and headers to answer every file with."""
        self.spoil = bytes
        """From a file's bytes to those that are sent, whole or in parts."""

    def commit(self):
        """Every branch moves on."""
        self.history.append(dict(self.files))

    def tree(self, repo, revision):
        """The commit that a branch or a commit stands for, and its files."""
        for age, files in enumerate([*self.history, self.files]):
            for branch in {at for at, _ in files}:
                commit = hashlib.sha1(f"{branch} {age}".encode()).hexdigest()
                is_head = files is self.files and branch == f"{repo}@{revision}".removesuffix("@main")
                if is_head or commit == revision:
                    return commit, {name: body for (at, name), body in files.items() if at == branch}
        return None, {}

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


@contextmanager
def using_hub(folder, monkeypatch):
    """A served hub that this process asks, with no token and an empty cache in `folder`."""
    with serving_hub() as server:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "no token"))
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
