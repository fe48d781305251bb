"""Loaders for `InMemoryPipeline`. A loader is a callable that returns a dict of arrays."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.data.loaders._chat import Chat
from kauldron_lite.data.loaders._chat_template import ChatTemplate as ChatTemplate
from kauldron_lite.data.loaders._image_folder import ImageFolder
from kauldron_lite.data.loaders._npz import Npz
from kauldron_lite.data.loaders._small_images import Digits, FashionMnist
from kauldron_lite.data.loaders._split import Split
from kauldron_lite.data.loaders._table import Table
from kauldron_lite.data.loaders._text import TextWindows

__all__ = ["Chat", "Digits", "FashionMnist", "ImageFolder", "Npz", "Split", "Table", "TextWindows"]

__getattr__ = explain_missing_names(__name__)
