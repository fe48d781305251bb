"""Writers for experiment trackers. A thread talks to the tracker, so that training never waits."""

import abc
import atexit
import dataclasses
import functools
import json
import logging
import queue
import re
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from etils import epath

from kauldron_lite import kontext
from kauldron_lite._errors import import_extra, require_within
from kauldron_lite._files import replace_file
from kauldron_lite._paths import as_path
from kauldron_lite.writers._base import WriterBase
from kauldron_lite.writers._values import as_numbers

_log = logging.getLogger(__name__)


class _Run(NamedTuple):
    """An open run of a tracker."""

    log: Callable[[int, dict[str, float]], Any]
    finish: Callable[[bool], Any]  # Told whether training failed.


class _Session:
    """One launch's connection to a run, shared by the writers of all collections."""

    def __init__(self, writer: "_TrackerWriter") -> None:
        self.writer, self._has_warned = writer, False
        self.rows: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send, name="tracker", daemon=True)
        self._thread.start()
        atexit.register(writer.close)

    def close(self) -> None:
        atexit.unregister(self.writer.close)
        self.rows.put(None)
        self._thread.join(self.writer.timeout)
        if self._thread.is_alive():
            self._warn(f"It was still busy after {self.writer.timeout} s.")

    def _send(self) -> None:
        run = None
        while True:
            item = self.rows.get()
            try:
                if item:
                    run = run or self.writer._open()
                    run.log(*item)
                elif run:
                    run.finish(self.writer._read("status.json").get("state") == "error")
            except Exception as error:
                self._warn(f"{type(error).__name__}: {error}")
            if not item:
                return

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = type(self.writer).__name__
            _log.warning("%s is dropping metrics. Training is not affected. %s", name, problem)


_sessions: dict[Any, _Session] = {}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _TrackerWriter(WriterBase):
    """Sends numbers as `<collection>/<tag>`. The workdir keeps the run's id for a resume.

    Attributes:
        name: The run's name. None takes that of the workdir.
        timeout: The seconds to wait, at the end, for rows that have not been sent yet.
    """

    name: str | None = None
    timeout: float = 60.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(f"{type(self).__name__}.timeout", self.timeout, 0)

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        row = {f"{self.collection}/{tag}": x for tag, x in as_numbers(scalars).items()}
        self._session().rows.put((int(step), row))

    def rewind(self, step: int) -> None:
        """Keeps the rows, since trackers cannot delete any.

        Args:
            step: The step that training resumes from. With -1, the tracker starts a new run.
        """
        if self.collection == "train":
            self.close()
            self._session()  # So that it is this writer that opens the run.
            if step < 0 and self._id_file:
                self._id_file.unlink(missing_ok=True)

    def close(self) -> None:
        if session := _sessions.pop((self._place, str(self.workdir)), None):
            session.close()

    @abc.abstractmethod
    def _open(self) -> _Run:
        """Starts or continues the run. An evaluator's writer does so only in a job of its own."""

    @property
    @abc.abstractmethod
    def _place(self) -> tuple[Any, ...]:
        """The tracker's name, and whatever says where its runs are."""

    def _session(self) -> _Session:
        self._require_filled("workdir")
        if (key := (self._place, str(self.workdir))) not in _sessions:
            _sessions[key] = _Session(self)
        return _sessions[key]

    @functools.cached_property
    def _folder(self) -> epath.Path | None:
        return None if self.workdir is None else as_path(self.workdir)

    @property
    def _id_file(self) -> epath.Path | None:
        name = f"{self._place[0]}_{zlib.crc32(repr(self._place).encode()):08x}.json"
        return self._folder and self._folder / name

    def _run_id(self, create: Callable[[], str]) -> str:
        if (path := self._id_file) is None:
            return create()
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, [json.dumps({"run_id": create()}).encode()])
        return self._read(path.name)["run_id"]

    def _read(self, name: str) -> dict[str, Any]:
        path = self._folder and self._folder / name
        return json.loads(path.read_text()) if path and path.exists() else {}

    def _config(self) -> dict[str, Any]:
        """The run's config by dotted path, less the writers, whose settings may be secret."""
        fields = kontext.flatten_with_path(self._read("config.json"), separator=".")
        return {path: x for path, x in fields.items() if "writer" not in path.split(".")}

    @property
    def _run_name(self) -> str | None:
        return self.name or (self._folder.name if self._folder else None)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class WandbWriter(_TrackerWriter):
    """Logs numbers to Weights & Biases, against the axis `step`. It needs the extra `wandb`.

    Attributes:
        project: The project, as in `wandb.init`.
        entity: The user or team, as in `wandb.init`.
        options: More arguments of `wandb.init`, such as `{"mode": "offline"}`.
    """

    project: str | None = None
    entity: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        import_extra("wandb", extra="wandb")

    @property
    def _place(self) -> tuple[Any, ...]:
        return "wandb", self.entity, self.project

    def _open(self) -> _Run:
        run_id, name = self._run_id(lambda: secrets.token_hex(8)), self._run_name
        arguments = {"id": run_id, "group": run_id, "name": name, "config": self._config()}
        if self.collection != "train":  # Two processes cannot both resume one run.
            arguments["id"] = f"{run_id}-{self.collection}"
            arguments["name"] = name and f"{name}-{self.collection}"
        arguments |= {"project": self.project, "entity": self.entity, "resume": "allow"}
        arguments |= {"reinit": "create_new", **self.options}
        run = import_extra("wandb", extra="wandb").init(**arguments)
        run.define_metric("*", step_metric="step")  # Its own axis drops a step that comes late.
        return _Run(
            lambda step, row: run.log({"step": step, **row}),
            lambda failed: run.finish(exit_code=int(failed)),
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MlflowWriter(_TrackerWriter):
    """Logs numbers to MLflow. It needs the extra `mlflow`.

    Attributes:
        experiment: The experiment's name. It is created if it does not exist.
        tracking_uri: The server or store. None takes MLflow's default, such as
            `MLFLOW_TRACKING_URI`.
    """

    experiment: str = "Default"
    tracking_uri: str | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        import_extra("mlflow", extra="mlflow")

    @property
    def _place(self) -> tuple[Any, ...]:
        return "mlflow", self.tracking_uri, self.experiment

    def _open(self) -> _Run:
        mlflow = import_extra("mlflow", extra="mlflow")
        client, illegal = mlflow.MlflowClient(self.tracking_uri), re.compile(r"[^\w./ -]")
        is_new = not (self._id_file and self._id_file.exists())
        ends_run = is_new or self.collection == "train"

        def create() -> str:
            found = client.get_experiment_by_name(self.experiment)
            where = found.experiment_id if found else client.create_experiment(self.experiment)
            return client.create_run(where, run_name=self._run_name).info.run_id

        def log(step: int, row: dict[str, float]) -> None:
            now, metric = time.time_ns() // 10**6, mlflow.entities.Metric
            client.log_batch(
                run_id, [metric(illegal.sub("_", k), x, now, step) for k, x in row.items()]
            )

        def finish(failed: bool) -> None:
            if ends_run:
                client.set_terminated(run_id, "FAILED" if failed else "FINISHED")

        run_id = self._run_id(create)
        if is_new:
            config = {illegal.sub("_", key)[-250:]: str(x) for key, x in self._config().items()}
            client.log_batch(run_id, params=[mlflow.entities.Param(*x) for x in config.items()])
        elif ends_run:
            client.update_run(run_id, status="RUNNING")
        return _Run(log, finish)
