"""As much of the Hugging Face Hub as reading a data set of Parquet files needs, on a local port."""

import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pyarrow
import pyarrow.parquet

COMMIT = "0" * 39 + "1"


class MockHub(ThreadingHTTPServer):
    """Serves `shards`, each a list of texts, as any data set. `fault(path)` may give a status to fail with."""

    def __init__(self, shards, configs=()):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {f"data/train-{n:05}-of-{len(shards):05}.parquet": packed(texts) for n, texts in enumerate(shards)}
        lines = [f"- config_name: {name}\n  data_files: data/*\n" for name in configs]
        self.card = {"README.md": f"---\nconfigs:\n{''.join(lines)}---\n".encode()} if configs else {}
        self.fault = lambda path: None
        self.fetched = []
        self.environment = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_DISABLE_XET": "1"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def entries(self, folder, recursive):
        files = [{"type": "file", "path": name, "size": len(one), "oid": COMMIT} for name, one in self.files.items()]
        return files if folder else [{"type": "directory", "path": "data", "oid": COMMIT}, *(files * recursive)]


def packed(texts):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file, row_group_size=20)
    return file.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlparse(self.path).path)
        name = path.split("/resolve/")[-1].partition("/")[2]
        if status := hub.fault(path):
            self.answer(status, b"", {"X-Error-Code": "GatedRepo"} if status == 401 else {})
        elif name in hub.files | hub.card:
            self.answer_with_file(name)
        elif tree := re.fullmatch(r"/api/.*/tree/\w+/?(data)?", path):
            self.answer(200, json.dumps(hub.entries(tree[1], "recursive=true" in self.path.lower())).encode())
        elif "/paths-info" in path:
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            found = [one for one in hub.entries("", True) if re.search(rf"""[="]{one["path"]}([&"]|$)""", asked)]
            self.answer(200, json.dumps(found).encode())
        elif repo := re.fullmatch(r"/api/datasets/([^/]+/[^/]+)(/revision/\w+)?", path):
            self.answer(200, json.dumps({"id": repo[1], "sha": COMMIT}).encode())
        else:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

    do_HEAD = do_POST = do_GET

    def answer_with_file(self, name):
        content = (self.server.files | self.server.card)[name]
        if self.command == "GET":
            self.server.fetched.append(name)
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": COMMIT}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(asked[1]), min(int(asked[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            content = content[first : last + 1]
        self.answer(206 if asked else 200, content, headers)

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
