"""A served query's path as an MLflow trace."""

from collections.abc import Mapping, Sequence
from typing import Any

from disrouter.tracking.connection import Connection

SERVING_SUFFIX = "-serving"


class Tracer:
    """A writer of traces to one experiment. MLflow sends them in the background."""

    def __init__(self, connection: Connection, experiment: str, tags: Mapping[str, str]) -> None:
        import mlflow

        self.experiment = connection.experiment(experiment + SERVING_SUFFIX)
        self.tags = dict(tags)
        mlflow.set_tracking_uri(connection.uri)  # Its exporter takes no address of its own.

    def send(
        self,
        times: tuple[int, int],
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        stops: Sequence[tuple[str, Mapping[str, Any]]],
    ) -> None:
        """Each stop on the path is a span. Only the whole is timed."""
        from mlflow import start_span_no_context as start

        root = start(
            "cascade",
            "CHAIN",
            inputs=dict(inputs),
            tags=self.tags,
            experiment_id=self.experiment,
            start_time_ns=times[0],
        )
        for place, (member, did) in enumerate(stops, 1):
            span = start(member, "LLM", parent_span=root, start_time_ns=times[0] + place)
            span.end(dict(did), end_time_ns=times[0] + place)
        root.end(
            dict(outputs), status="ERROR" if "error" in outputs else "OK", end_time_ns=times[1]
        )

    def flush(self) -> None:
        import mlflow

        mlflow.flush_trace_async_logging()
