"""Sweeps and searches, from Python or by `kauldron-lite launch`: here or on Slurm."""

from kauldron_lite._errors import explain_missing_names
from kauldron_lite.launch._job import Job
from kauldron_lite.launch._machine import require_workers as require_workers
from kauldron_lite.launch._machine import run_here as run_here
from kauldron_lite.launch._machine import search_here as search_here
from kauldron_lite.launch._plan import Planner as Planner
from kauldron_lite.launch._plan import plan as plan
from kauldron_lite.launch._python import search, sweep
from kauldron_lite.launch._search import Goal as Goal
from kauldron_lite.launch._slurm import submit as submit
from kauldron_lite.launch._worker import serve as serve

__all__ = ["Job", "search", "sweep"]

__getattr__ = explain_missing_names(__name__)
