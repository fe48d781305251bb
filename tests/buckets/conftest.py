"""Real gcsfs, Orbax and TensorStore, against a fake server."""

import itertools
import json
import threading

import fsspec.config
import pytest

from tests.buckets import fake_gcs

_numbers = itertools.count()


@pytest.fixture(scope="session")
def server():
    """One for all tests, since each client reads its address only once."""
    pytest.importorskip("gcsfs")
    with fake_gcs.Server() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment().items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", json.loads(server.environment()["FSSPEC_GCS"]))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(server, monkeypatch):
    """The URL of a new and empty bucket."""
    server.buckets[name := f"bucket-{next(_numbers)}"] = {}
    monkeypatch.setattr(server, "on_request", server.on_request)  # A test may set its own.
    yield f"gs://{name}"
    assert not server.strays


@pytest.fixture
def objects(server, bucket):
    """What the bucket holds, to read and change behind the clients' backs."""
    return server.buckets[bucket.removeprefix("gs://")]


@pytest.fixture
def download(objects, tmp_path):
    """Copies the bucket to a local folder."""

    def copy():
        for name, (content, _) in objects.items():
            (path := tmp_path / "bucket" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return tmp_path / "bucket"

    return copy
