"""A stage: the components that one pool of workers runs on a slice."""

from dataclasses import dataclass, field

from daqmill.components.model.graph import Node

ROLES = ("atp", "unfolder", "mapper", "folder")


@dataclass
class Stage:
    """One stop of a slice between assembly and the tap. The first is the ATP's."""

    pool: str  # the workers that run it: one of ROLES, or a pool that a factory names
    nodes: list[Node] = field(default_factory=list)
    builds: str = ""  # the level that the ATP assembles first
    keeps: set[tuple[str, str]] = field(default_factory=set)  # (level, collection), after it

    @property
    def role(self) -> str:
        return self.pool if self.pool in ROLES else "mapper"

    @property
    def description(self) -> str:
        names = [node.name for node in self.nodes if node.kind != "decision"]
        return ", ".join([f"build {self.builds}s", *names] if self.builds else names)

    @property
    def foreign(self) -> bool:
        """Whether it runs code that is not daqmill's own."""
        return any(node.code.foreign for node in self.nodes if node.code)
