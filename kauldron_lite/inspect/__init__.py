"""Looking at a trainer or a run."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.callbacks import Profiler
from kauldron_lite.comparison import Comparison as Comparison
from kauldron_lite.comparison import print_tables as print_tables
from kauldron_lite.comparison import printable as printable
from kauldron_lite.comparison import read_metrics
from kauldron_lite.comparison import to_csv as to_csv
from kauldron_lite.comparison import to_html as to_html
from kauldron_lite.inspect._batch import get_batch_stats, plot_batch
from kauldron_lite.inspect._compiled import compile_step as compile_step
from kauldron_lite.inspect._model import get_colab_model_overview
from kauldron_lite.inspect._schedules import plot_schedules
from kauldron_lite.inspect._sizing import describe_shortfall as describe_shortfall
from kauldron_lite.inspect._sizing import describe_step as describe_step
from kauldron_lite.inspect._specs import plot_context, plot_sharding
from kauldron_lite.inspect._targets import find_target as find_target
from kauldron_lite.inspect._trainer import show_trainer_info
from kauldron_lite.inspect._update import report_update as report_update

__all__ = [
    "Profiler",
    "get_batch_stats",
    "get_colab_model_overview",
    "plot_batch",
    "plot_context",
    "plot_schedules",
    "plot_sharding",
    "read_metrics",
    "show_trainer_info",
]

__getattr__ = explain_missing_names(__name__)
