import sys

import pytest

from kauldron_lite import kd
from kauldron_lite._errors import UserError
from kauldron_lite.data import loaders
from tests import toys


@pytest.mark.parametrize("scheme", ["gs", "s3", "https"])
def test_a_loader_says_that_it_reads_only_local_files(scheme):
    url = f"{scheme}://bucket/data"
    for loader in (
        loaders.Table(url),
        loaders.Npz(url),
        loaders.Chat(url, tokenizer="."),
        loaders.ImageFolder(url),
        loaders.TextWindows(url, length=1),
    ):
        with pytest.raises(UserError, match=f"{url}: A loader reads only local files"):
            loader()


def test_a_store_whose_client_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    url = "s3://bucket/data"
    for read in (
        lambda: kd.data.py.Json(url, shuffle=False).data_source,
        lambda: kd.inspect.read_metrics(url),
        toys.trainer(init_transform=kd.ckpts.SafetensorsLoader(source=url)).init_state,
    ):
        with pytest.raises(UserError, match=f"Cannot read {url}: Install s3fs"):
            read()
