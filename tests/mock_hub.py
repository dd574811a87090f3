"""A small Hugging Face Hub on 127.0.0.1."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INFO = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?")
TREE = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)")
FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


def digest(content):
    return hashlib.sha1(content).hexdigest()


class MockHub(ThreadingHTTPServer):
    """`state` is "up", "failing" or "silent"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.state = "up"
        self.gated = set()
        self.revisions = {}
        self.requests = []
        self.sent = []
        self.closing = threading.Event()
        self.trouble = ()  # a pattern of paths, and their status and headers; without those, they get no answer
        self.hiccups = []  # the statuses of the next answers; None drops the connection
        self.deaf = socket.socket()  # bound and not listening: a Hub that is down
        self.deaf.bind(("127.0.0.1", 0))
        self.deaf_url = f"http://127.0.0.1:{self.deaf.getsockname()[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, name, folder, branch="main"):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = digest(b"".join(files.values()))
        self.revisions.setdefault(name, {}).update({branch: (commit, files), commit: (commit, files)})
        return commit

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()
        self.deaf.close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        match = INFO.fullmatch(path) or TREE.fullmatch(path) or FILE.fullmatch(path)
        if not match:
            return self.answer(404)
        hub.requests.append(path)
        if hub.hiccups:
            status = hub.hiccups.pop(0)
            return status and self.answer(status)
        if hub.trouble and re.search(hub.trouble[0], path):
            return self.answer(*hub.trouble[1:]) if hub.trouble[1:] else hub.closing.wait()
        if hub.state == "silent":
            return hub.closing.wait()
        if hub.state == "failing":
            return self.answer(500)
        name = match["name"]
        revision = match["revision"] or "main"
        if name not in hub.revisions:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in hub.revisions[name]:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[name][revision]
        if match.re is INFO:
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            info.update(private=False, downloads=0, likes=0, tags=[])
            return self.answer(200, body=json.dumps(info).encode())
        if match.re is TREE:
            tree = [{"type": "file", "path": file, "size": len(x), "oid": digest(x)} for file, x in files.items()]
            return self.answer(200, body=json.dumps(tree).encode())
        if name in hub.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if match["file"] not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.send_file(match["file"], files[match["file"]], commit)

    do_HEAD = do_GET

    def send_file(self, file, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(content)}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span:
            return self.answer(206, headers, content[int(span[1]) : int(span[2]) + 1])
        if self.command == "GET":
            self.server.sent.append(file)
        return self.answer(200, headers, content)

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for key, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
