"""A stand-in for the Hugging Face hub on loopback: the endpoints that its clients use."""

import contextlib
import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow.parquet as pq
import yaml

EXPORT = "refs/convert/parquet"
USUAL = ("train", "validation", "test")
# Each benchmark's repository, splits and configs, written out so as not to lean on the catalogue.
LAYOUTS = {
    "gsm8k": ("openai/gsm8k", ("train", "test"), ["main", "socratic"]),
    "arc": ("allenai/ai2_arc", USUAL, ["ARC-Challenge", "ARC-Easy"]),
    "mmlu": ("cais/mmlu", ("test", "validation", "dev", "auxiliary_train"), ["anatomy", "all"]),
    "race_high": ("ehovy/race", USUAL, ["all", "high", "middle"]),
    "openbookqa": ("allenai/openbookqa", USUAL, ["additional", "main"]),
    "drop": ("ucinlp/drop", ("train", "validation"), ["default"]),
    "cosmosqa": ("allenai/cosmos_qa", USUAL, ["default"]),
    "squad": ("rajpurkar/squad", ("train", "validation"), ["plain_text"]),
    "hellaswag": ("Rowan/hellaswag", USUAL, ["default"]),
    "headqa": ("EleutherAI/headqa", USUAL, ["en", "es"]),
}


class Hub:
    def __init__(self):
        self.commits = {}  # (repository, commit): files
        self.refs = {}  # (repository, branch or tag): commit
        self.downloads = []  # (repository, path)
        self.requests = 0

    def push(self, repo, files, ref="main"):
        """`repo` is "datasets/owner/name" or "models/owner/name". Returns the commit."""
        commit = _sha(repr((repo, ref, sorted(files.items()))).encode())
        self.commits[repo, commit], self.refs[repo, ref] = files, commit
        return commit

    def push_benchmark(self, name, table_of):
        """`table_of(config, split)` gives the rows, which are served in two shards."""
        repo, splits, configs = LAYOUTS[name]
        repo, files, card = f"datasets/{repo}", {".gitattributes": b"*.parquet filter=lfs"}, []
        for config in configs:
            folder = "data" if config == "default" else config
            patterns = [{"split": split, "path": f"{folder}/{split}-*"} for split in splits]
            card.append({"config_name": config, "data_files": patterns})
            for split in splits:
                table = table_of(config, split)
                for n, shard in enumerate([table[: len(table) // 2], table[len(table) // 2 :]]):
                    path = f"{folder}/{split}-0000{n}-of-00002.parquet"
                    if name == "cosmosqa":
                        path = f"{config}/{split}/000{n}.parquet"
                    pq.write_table(shard, buffer := io.BytesIO())
                    files[path] = buffer.getvalue()
        if name == "cosmosqa":
            self.push(repo, {"README.md": b"# Cosmos QA", "cosmos_qa.py": b"raise SystemExit"})
            self.push(repo, files, EXPORT)
        else:
            readme = f"---\n{yaml.safe_dump({'configs': card})}---\n# {name}\n"
            self.push(repo, files | {"README.md": readme.encode()})

    def answer(self, method, url, body):
        """The status, headers and body of the reply."""
        self.requests += 1
        parts = urlsplit(url)
        api = re.fullmatch(r"/api/(\w+/[^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", parts.path)
        file = re.fullmatch(r"/((?:datasets/)?[^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", parts.path)
        if not (match := api or file):
            return 404, {}, b""
        repo, action, ref, path = (unquote(group or "") for group in match.groups())
        repo = repo if repo.count("/") == 2 else f"models/{repo}"
        if (repo, "main") not in self.refs:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.refs.get((repo, ref or "main"), ref)
        if (files := self.commits.get((repo, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers = {"X-Repo-Commit": commit}
        missing = 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        entries = _entries(files)
        if action == "resolve":
            if path not in files:
                return missing
            if method == "GET":
                self.downloads.append((repo, path))
            return 200, headers | {"ETag": f'"{_sha(files[path])}"'}, files[path]
        if action == "tree":
            if path and path not in entries:
                return missing
            deep = parse_qs(parts.query).get("recursive", [""])[0].lower() == "true"
            reply = [
                entry
                for name, entry in entries.items()
                if PurePosixPath(path) in list(PurePosixPath(name).parents)[: None if deep else 1]
            ]
        elif action == "paths-info":
            reply = [entries[name] for name in parse_qs(body)["paths"] if name in entries]
        else:
            siblings = [{"rfilename": name} for name in files]
            reply = {"id": repo.partition("/")[2], "sha": commit, "siblings": siblings}
        return 200, {"Content-Type": "application/json"}, json.dumps(reply).encode()

    @contextlib.contextmanager
    def serving(self):
        """Yields the address, for HF_ENDPOINT."""
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def reply(self):
                asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                status, headers, body = hub.answer(self.command, self.path, asked)
                self.send_response(status)
                for key, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(key, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

            do_GET = do_HEAD = do_POST = reply

            def log_message(self, *arguments):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()


def _sha(content):
    return hashlib.sha1(content).hexdigest()


def _entries(files):
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents} - {"."}
    return {
        name: {"type": "directory", "path": name, "oid": _sha(name.encode()), "size": 0}
        for name in sorted(folders)
    } | {
        name: {"type": "file", "path": name, "oid": _sha(content), "size": len(content)}
        for name, content in files.items()
    }
