"""As much of Cloud Storage's JSON API as gcsfs and TensorStore use, in memory and on loopback.

It keeps generations and honours preconditions, on which TensorStore's commits rest.
"""

import base64
import hashlib
import http.server
import itertools
import json
import os
import re
import threading
import urllib.parse

import google_crc32c


class Server(http.server.ThreadingHTTPServer):
    """Serves `buckets`.

    Attributes:
        buckets: By name, each one's objects: by name, their content and generation.
        on_request: Is given the method and the object's name, or a listing's prefix. It may hold
            the request up, and may return an HTTP status to fail it with.
        strays: The requests that are no part of the API, such as one for credentials.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.buckets, self.strays, self.on_request = {}, [], lambda method, name: None
        self.uploads, self.numbers, self.lock = {}, itertools.count(1), threading.Lock()

    def environment(self):
        """What sends every client here, and keeps it from looking for credentials."""
        host = f"localhost:{self.server_port}"  # A name, so that clients have to look it up.
        return {
            "STORAGE_EMULATOR_HOST": f"http://{host}",
            "FSSPEC_GCS": '{"token": "anon"}',
            "GCSFS_NO_TELEMETRY": "1",  # Or gcsfs asks a metadata server where it runs.
            "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
            "TENSORSTORE_GCS_BACKEND": "gcs",  # Or Orbax asks Google for the kind of bucket.
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
            "GOOGLE_APPLICATION_CREDENTIALS": os.devnull,  # Or a client takes the developer's.
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], host),
        }

    def handle_error(self, request, client_address):
        """Clients hang up: gcsfs cancels requests, and tests kill processes."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return  # An upload that is cut short leaves nothing.
        status, content, headers = self._answer(body)
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, *args):
        pass

    def _answer(self, body):
        url = urllib.parse.urlsplit(self.path)
        self.query = query = dict(urllib.parse.parse_qsl(url.query))
        route = r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?([^/]*)(?:/(\w+)/.*o/([^/]+))?"
        if not (match := re.fullmatch(route, url.path)):
            self.server.strays.append(self.path)
            return 400, b"", {}
        self.bucket, has_o, name, verb, target = map(urllib.parse.unquote, match.groups(""))
        kind, name = query.get("uploadType"), name or query.get("name", "")
        if kind == "multipart":
            _, description, body = body.split(b"\n\n", 2)
            name = json.JSONDecoder().raw_decode(description.decode())[0]["name"]
            body = body.rpartition(b"\n--")[0]
        elif kind == "resumable" and "upload_id" not in query:
            name = name or json.loads(body)["name"]
        if status := self.server.on_request(self.command, name or query.get("prefix", "")):
            return status, b"", {}
        with self.server.lock:
            if (objects := self.server.buckets.get(self.bucket)) is None:
                return 404, b"", {}
            self.objects = objects
            if kind == "resumable":
                return self._upload_in_parts(name, body)
            if not name:
                return 200, self._list() if has_o else {"name": self.bucket}, {}
            content, generation = objects.get(name, (None, 0))
            if not kind and (
                content is None or int(query.get("generation", generation)) != generation
            ):
                return 404, b"", {}
            if int(query.get("ifGenerationMatch", generation)) != generation:
                return 412, b"", {}
            if query.get("ifGenerationNotMatch") == str(generation):
                return 304, b"", {}
            if kind:
                return 200, self._store(name, body), {}
            if self.command == "DELETE" or verb == "moveTo":
                del objects[name]
            if verb:
                return 200, self._store(target, content) | {"done": True}, {}
            if self.command == "DELETE":
                return 204, b"", {}
            if query.get("alt") == "media":
                return self._download(content, generation)
            return 200, self._describe(name), {}

    def _upload_in_parts(self, name, body):
        if (upload := self.query.get("upload_id")) is None:
            self.server.uploads[upload := str(next(self.server.numbers))] = b""
            query = urllib.parse.urlencode({**self.query, "name": name, "upload_id": upload})
            path = self.path.partition("?")[0]
            return 200, b"", {"Location": f"http://{self.headers['Host']}{path}?{query}"}
        if self.command == "DELETE":
            return 204, b"", {}
        self.server.uploads[upload] = content = self.server.uploads[upload] + body
        if self.headers["Content-Range"].rpartition("/")[2] != str(len(content)):
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
        return 200, self._store(name, self.server.uploads.pop(upload)), {}

    def _download(self, content, generation):
        headers = {"x-goog-generation": generation, "Content-Type": "application/octet-stream"}
        if not (asked := self.headers.get("Range")):
            return 200, content, headers
        first, last = asked.removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(content) - int(last), 0)
        if not (part := content[start : int(last) + 1 if first and last else None]):
            return 416, b"", {}
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return 206, part, headers

    def _list(self):
        prefix, found = self.query.get("prefix", ""), {}
        start = max(self.query.get("startOffset", ""), self.query.get("pageToken", ""))
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            if start <= name < self.query.get("endOffset", "\U0010ffff"):
                head, slash, _ = name[len(prefix) :].partition(self.query.get("delimiter", "\0"))
                found.setdefault(prefix + head + slash, None if slash else self._describe(name))
        limit = int(self.query.get("maxResults", 1000))
        page, rest = list(found)[:limit], list(found)[limit:]
        return {
            "items": [found[name] for name in page if found[name]],
            "prefixes": [name for name in page if not found[name]],
            **({"nextPageToken": rest[0]} if rest else {}),
        }

    def _store(self, name, content):
        self.objects[name] = content, next(self.server.numbers)
        return self._describe(name)

    def _describe(self, name):
        content, generation = self.objects[name]
        md5, crc = hashlib.md5(content, usedforsecurity=False), google_crc32c.Checksum(content)
        return {
            "bucket": self.bucket,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "md5Hash": base64.b64encode(md5.digest()).decode(),
            "crc32c": base64.b64encode(crc.digest()).decode(),
            **dict.fromkeys(["timeCreated", "updated"], "2026-01-01T00:00:00.000Z"),
        }
