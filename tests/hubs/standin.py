"""Hugging Face's and ModelScope's download routes on the loopback interface, for their own clients to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Hub:
    def __init__(self):
        self.repositories = {}  # by name and branch: each file's bytes
        self.sent = []  # each download's file, first byte and length
        self.alters = lambda path, data: data  # what is sent of a file
        self.refusals = {}  # by a pattern of the URL: the statuses to answer with first, or one for ever
        self.sends_ranges = True

    def publish(self, name, files, branch="main"):
        """`files` is a folder, or bytes by their paths."""
        files = files if isinstance(files, dict) else {each.name: each.read_bytes() for each in files.iterdir()}
        self.repositories[name, branch] = files
        self.repositories[name, commit_of(files)] = files

    def bytes_sent(self, pattern):
        return sum(length for path, _, length in self.sent if re.search(pattern, path))


def commit_of(files):
    return sha256(repr({path: sha256(data) for path, data in files.items()}).encode())[:40]


def tree_entry(path, data):
    entry = {
        "type": "file",
        "path": path,
        "size": len(data),
        "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(),
    }
    is_large = path.endswith((".gguf", ".safetensors"))
    return entry | ({"lfs": {"oid": sha256(data), "size": len(data), "pointerSize": 130}} if is_large else {})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url, repositories = urlsplit(self.path), self.server.hub.repositories
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        for pattern, statuses in self.server.hub.refusals.items():
            if statuses and re.search(pattern, unquote(self.path)):
                return self.send(statuses if isinstance(statuses, int) else statuses.pop(0), b"{}", {})
        try:
            if found := re.fullmatch(r"/api/v1/models/(.+)/repo(/files)?", path):
                files = repositories[found[1], query["Revision"].replace("master", "main")]
                if not found[2]:
                    return self.send_file(files, query["FilePath"])
                listed = [{"Path": name, "Size": len(data), "Sha256": sha256(data)} for name, data in files.items()]
                return self.send_json({"Code": 200, "Data": {"Files": listed}})
            if found := re.fullmatch(r"/api/models/(.+)/(revision|tree)/([^/]+)", path):
                files = repositories[found[1], found[3]]
                if found[2] == "tree":
                    return self.send_json([tree_entry(*each) for each in files.items()])
                return self.send_json({"id": found[1], "sha": commit_of(files)})
            found = re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", path)
            return self.send_file(repositories[found[1], found[2]], found[3])
        except (KeyError, TypeError):
            return self.send(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send_file(self, files, path):
        data, status, start = self.server.hub.alters(path, files[path]), 200, 0
        headers = {"ETag": f'"{sha256(files[path])}"', "X-Repo-Commit": commit_of(files)}
        found = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if found and self.server.hub.sends_ranges:
            status, start, last = 206, int(found[1]), int(found[2] or len(data) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            data = data[start : last + 1]
        if self.command == "GET":
            self.server.hub.sent.append((path, start, len(data)))
        self.send(status, data, headers)

    def send(self, status, data, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):  # a client may have read all that it wants
            self.wfile.write(data if self.command == "GET" else b"")


@contextmanager
def running_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = Hub()
        server.hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.hub
        server.shutdown()
