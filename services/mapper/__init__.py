"""The mapper: runs factories and triggers."""

from daqmill.engine.worker import create

__all__ = ["create"]
