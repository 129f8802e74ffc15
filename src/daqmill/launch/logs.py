"""The log, as readable lines or as JSON."""

import json
import logging
from datetime import UTC, datetime


class _JsonFormatter(logging.Formatter):
    """Writes each record as one line of JSON."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": moment, "level": record.levelname.lower(), "service": self._label}
        return json.dumps(entry | {"message": super().format(record)})


def log_to_stderr(label: str, as_json: bool = False) -> None:
    """Label this process's log. Once a process logs JSON, it and its children keep to that."""
    logger, handler = logging.getLogger("daqmill"), logging.StreamHandler()
    if as_json or any(isinstance(earlier.formatter, _JsonFormatter) for earlier in logger.handlers):
        handler.setFormatter(_JsonFormatter(label))
    else:
        handler.setFormatter(logging.Formatter(f"%(asctime)s {label}: %(message)s", "%H:%M:%S"))
    logger.setLevel(logging.INFO)
    for each in logger, logging.getLogger("uvicorn"):
        each.handlers, each.propagate = [handler], False
