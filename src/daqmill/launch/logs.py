"""The log, as readable lines or as JSON."""

import json
import logging
from datetime import UTC, datetime


class _Json(logging.Formatter):
    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": moment, "level": record.levelname.lower(), "service": self._label}
        return json.dumps(entry | {"message": super().format(record)})


def log_to_stderr(label: str, as_json: bool = False) -> None:
    """A process that logs JSON goes on doing so, and so do its children."""
    logger, handler = logging.getLogger("daqmill"), logging.StreamHandler()
    if as_json or any(isinstance(earlier.formatter, _Json) for earlier in logger.handlers):
        handler.setFormatter(_Json(label))
    else:
        handler.setFormatter(logging.Formatter(f"%(asctime)s {label}: %(message)s", "%H:%M:%S"))
    logger.setLevel(logging.INFO)
    for each in logger, logging.getLogger("uvicorn"):
        each.handlers, each.propagate = [handler], False
