"""A hub on the loopback address, with just the calls that the real client makes for small files."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_aSecretThatMustNotBeSaved"


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # from a repository and a branch or commit to its files
        self.downloads, self.created, self.refuses_commits = [], [], False

    def publish(self, name, files, branch="main"):
        self.revisions[name, branch] = self.revisions[name, commit_of(files)] = files


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        info = re.fullmatch(r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?", path)
        file = re.fullmatch(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        found = info or file
        files = found and self.server.revisions.get((found[1], found[3] or "main"))
        if files is None or (file and file[4] not in files):
            return self.answer({}, 404, X_Error_Code="RepoNotFound" if files is None else "EntryNotFound")
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if file:
            self.server.downloads += [file[4]] if self.command == "GET" else []
            return self.answer(files[file[4]], ETag=f'"{digests[file[4]]}"', X_Repo_Commit=commit_of(files))
        if info[2] == "tree":
            return self.answer(
                [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
            )
        siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
        return self.answer({"id": info[1], "sha": commit_of(files), "siblings": siblings})

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self.answer({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization'] or 'me'}/{request['name']}"
            hub.created.append(request)
            hub.publish(name, hub.revisions.get((name, "main"), {}))
            return self.answer({"url": f"{hub.url}/{name}"})
        name, call = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", self.path).groups()
        if call == "preupload":
            files = json.loads(body)["files"]
            return self.answer(
                {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        if hub.refuses_commits:
            return self.answer({"error": "Out of storage"}, 403)
        files = dict(hub.revisions[name, "main"])
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        hub.publish(name, files)
        return self.answer({"commitUrl": f"{hub.url}/{name}/commit/{commit_of(files)}", "commitOid": commit_of(files)})
