"""The tables that wire components."""

from pydantic import ConfigDict

from daqmill.config.section import Name, Section


class Component(Section):
    """Keys that are not named here are the component's parameters."""

    model_config = ConfigDict(extra="allow")

    use: str
    """A built-in, "file.py:name" or "package.module:name"."""


class Components(Section):
    factories: dict[Name, Component] = {}
    triggers: dict[Name, Component] = {}
    unfolders: dict[Name, Component] = {}
    folders: dict[Name, Component] = {}
