"""A stage: the nodes that one pool of workers runs on a slice."""

from dataclasses import dataclass, field

from daqmill.components.model.graph import of_type
from daqmill.components.model.nodes import ComponentNode, DecisionNode, Node

# The services that run stages.
ROLES = ("atp", "unfolder", "mapper", "folder")


@dataclass
class Stage:
    """One stop of a slice on its way from assembly to the tap. The first is the ATP's."""

    pool: str  # the workers that run it: one of ROLES, or a pool that a factory names
    nodes: list[Node] = field(default_factory=list)
    builds: str = ""  # in the first stage, the level that the ATP assembles
    # The level and name of each collection that a later stage or an output needs.
    kept_collections: set[tuple[str, str]] = field(default_factory=set)

    @property
    def role(self) -> str:
        return self.pool if self.pool in ROLES else "mapper"

    @property
    def description(self) -> str:
        names = [node.name for node in self.nodes if not isinstance(node, DecisionNode)]
        return ", ".join([f"build {self.builds}s", *names] if self.builds else names)

    @property
    def components(self) -> list[ComponentNode]:
        return of_type(ComponentNode, self.nodes)

    @property
    def has_user_code(self) -> bool:
        """Whether it runs code that is not daqmill's own."""
        return any(node.code.is_user_code for node in self.components)
