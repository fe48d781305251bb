"""Where losses, metrics and summaries go: `metrics.jsonl`, TensorBoard, or a writer of yours."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite._run_files import read_rows
from kauldron_lite.writers._base import NoopWriter, WriterBase
from kauldron_lite.writers._copies import copy_logs as copy_logs
from kauldron_lite.writers._jsonl import JsonlWriter
from kauldron_lite.writers._multi import KDMetricWriter, MultiWriter
from kauldron_lite.writers._rehearsal import require_writable as require_writable
from kauldron_lite.writers._tensorboard import TensorBoardWriter
from kauldron_lite.writers._trackers import MlflowWriter, WandbWriter
from kauldron_lite.writers._values import check_value as check_value

__all__ = [
    "JsonlWriter",
    "KDMetricWriter",
    "MlflowWriter",
    "MultiWriter",
    "NoopWriter",
    "TensorBoardWriter",
    "WandbWriter",
    "WriterBase",
    "read_rows",
]

__getattr__ = explain_missing_names(__name__)
