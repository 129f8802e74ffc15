"""The unfolder: splits parents into children, or joins two streams."""

from daqmill.engine.worker import create

__all__ = ["create"]
