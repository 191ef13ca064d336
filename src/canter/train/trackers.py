"""Loggers for experiment trackers. Each imports its library only when it is made."""

import hashlib
import json
import re
import time
from collections.abc import Mapping
from typing import Any

from canter.errors import import_extra
from canter.store.folder import flat_settings


class WandbLogger:
    """Logs a run to Weights & Biases, for `Trainer(loggers=[...])`. A resumed run goes on in the same W&B run.

    Args:
        options: Keywords of `wandb.init`, such as `project`, `name` and `mode`.
    """

    def __init__(self, **options: Any) -> None:
        self._wandb, self._options = import_extra("wandb", "WandbLogger"), options

    def open(self, run: Mapping[str, Any]) -> None:
        defaults = {"id": run["run_id"], "resume": "allow", "reinit": "create_new", "config": dict(run)}
        # By default W&B uploads the command line, the working folder and the console, which may hold env_kwargs.
        private = {"x_disable_meta": True, "x_disable_machine_info": True, "console": "off", "disable_git": True}
        defaults["settings"] = self._wandb.Settings(**private, disable_code=True)
        self._run = self._wandb.init(**defaults | self._options)
        self._run.define_metric("*", step_metric="steps")
        self._has_failed = False

    def log(self, row: Mapping[str, float]) -> None:
        self._run.log(dict(row))

    def end(self, error: BaseException | None) -> None:
        self._has_failed = error is not None

    def close(self) -> None:
        self._run.finish(exit_code=int(self._has_failed))


class MLflowLogger:
    """Logs a run to MLflow, for `Trainer(loggers=[...])`. A resumed run goes on in the same MLflow run.

    Args:
        experiment: It is made if it does not exist.
        tracking_uri: By default MLflow's own, which `MLFLOW_TRACKING_URI` sets.
        run_name: By default MLflow makes one up.
    """

    _SECONDS_BETWEEN_WRITES = 2.0

    def __init__(
        self, experiment: str = "canter", tracking_uri: str | None = None, run_name: str | None = None
    ) -> None:
        self._mlflow = import_extra("mlflow", "MLflowLogger")
        self._experiment, self._uri, self._name = experiment, tracking_uri, run_name

    def open(self, run: Mapping[str, Any]) -> None:
        self._client = client = self._mlflow.MlflowClient(self._uri)
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        self._waiting: list[Any] = []
        self._written, self._is_running = time.monotonic(), False
        if earlier := client.search_runs([experiment], f"tags.canter_run_id = '{run['run_id']}'"):
            self._id = earlier[0].info.run_id
        else:
            tags = {"canter_run_id": run["run_id"]}
            self._id = client.create_run(experiment, tags=tags, run_name=self._name).info.run_id
        logged = client.get_run(self._id).data.params
        settings = {name: str(value) for name, value in flat_settings(run).items() if name not in logged}
        client.log_batch(self._id, params=[self._mlflow.entities.Param(*pair) for pair in settings.items()])
        if run["changes"]:  # MLflow's parameters cannot change.
            client.set_tag(self._id, "canter_changes", json.dumps(run["changes"]))

    def log(self, row: Mapping[str, float]) -> None:
        """Rows are written a few at a time, since each write takes a transaction or a request."""
        if not self._is_running:
            self._client.update_run(self._id, "RUNNING")
            self._is_running = True
        metric, now = self._mlflow.entities.Metric, int(1000 * time.time())
        self._waiting += [metric(_mlflow_name(name), value, now, int(row["steps"])) for name, value in row.items()]
        if time.monotonic() - self._written > self._SECONDS_BETWEEN_WRITES:
            self._write()

    def _write(self) -> None:
        metrics, self._waiting, self._written = self._waiting, [], time.monotonic()
        self._client.log_batch(self._id, metrics)

    def end(self, error: BaseException | None) -> None:
        """The run's status is set now, since in a notebook a trainer is seldom closed."""
        status = "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"
        try:
            self._write()
        finally:
            self._client.set_terminated(self._id, status)
            self._is_running = False


def _mlflow_name(name: str) -> str:
    """MLflow takes up to 250 plain characters that form a normal, relative path. Any other name gets its own digest."""
    parts = [part.strip(".") or "_" for part in re.sub(r"[^\w./ -]", "_", name).split("/")]
    if (plain := "/".join(parts)) == name and len(name) <= 250:
        return name
    return f"{plain[:240].rstrip('/')}-{hashlib.blake2b(name.encode(), digest_size=3).hexdigest()}"


TRACKERS = {"wandb": WandbLogger, "mlflow": MLflowLogger}
