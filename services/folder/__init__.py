"""The folder: reduces children into their parent."""

from daqmill.engine.worker import create

__all__ = ["create"]
