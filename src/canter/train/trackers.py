"""Loggers for experiment trackers. Each imports its library only when it is made."""

import re
import time
from collections.abc import Mapping
from typing import Any

from canter.errors import import_extra


class WandbLogger:
    """Logs a run to Weights & Biases, for `Trainer(loggers=[...])`. A resumed run goes on in the same W&B run.

    Args:
        options: Keywords of `wandb.init`, such as `project`, `name` and `mode`.
    """

    def __init__(self, **options: Any) -> None:
        self._wandb, self._options = import_extra("wandb", "WandbLogger"), options

    def open(self, run: Mapping[str, Any]) -> None:
        defaults = {"id": run["run_id"], "resume": "allow", "reinit": "create_new", "config": dict(run)}
        self._run = self._wandb.init(**defaults | self._options)
        self._run.define_metric("*", step_metric="steps")

    def log(self, row: Mapping[str, float]) -> None:
        self._run.log(dict(row))

    def close(self) -> None:
        self._run.finish()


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
        self._written = time.monotonic()
        if earlier := client.search_runs([experiment], f"tags.canter_run_id = '{run['run_id']}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
            return
        self._id = client.create_run(experiment, tags={"canter_run_id": run["run_id"]}, run_name=self._name).info.run_id
        settings = {"env": run["env"]["name"], "algorithm": run["algorithm"]["name"], "total_steps": run["total_steps"]}
        settings |= run["algorithm"]["settings"] | run["network"] | run["settings"]
        client.log_batch(self._id, params=[self._mlflow.entities.Param(key, str(own)) for key, own in settings.items()])

    def log(self, row: Mapping[str, float]) -> None:
        """Rows are written a few at a time, since each write takes a transaction or a request."""
        metric, now = self._mlflow.entities.Metric, int(1000 * time.time())
        self._waiting += [
            metric(re.sub(r"[^\w./ -]", "_", key), own, now, int(row["steps"])) for key, own in row.items()
        ]
        if time.monotonic() - self._written > self._SECONDS_BETWEEN_WRITES:
            self._write()

    def _write(self) -> None:
        metrics, self._waiting, self._written = self._waiting, [], time.monotonic()
        self._client.log_batch(self._id, metrics)

    def close(self) -> None:
        self._write()
        self._client.set_terminated(self._id)


TRACKERS = {"wandb": WandbLogger, "mlflow": MLflowLogger}
