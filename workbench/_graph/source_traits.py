"""What a network remembers of the model that it was imported from."""

from typing import Any, NamedTuple, Self

from workbench._checks import checked_layer_names, one_of
from workbench._graph.graph import Graph


class SourceTraits(NamedTuple):
    frozen: tuple[str, ...] = ()
    """The layers that were frozen in the source model."""
    softmax: str | None = None
    """The "softmax" or "log_softmax" at its end. A classifier's loss applies that, so only a regression keeps it."""

    def within(self, graph: Graph) -> Self:
        """The traits, with only those frozen names that are layers of this graph and have something to learn."""
        learning = {node.name for node in graph.nodes if node.learns}
        return self._replace(frozen=tuple(name for name in self.frozen if name in learning))

    def to_json(self) -> dict[str, Any]:
        return {"source": {"frozen": list(self.frozen), "softmax": self.softmax}} if any(self) else {}

    @classmethod
    def from_json(cls, saved: Any) -> Self:
        if (source := saved.get("source")) is None:
            return cls()
        softmax = source["softmax"] and one_of("softmax", source["softmax"], ("softmax", "log_softmax"))
        return cls(checked_layer_names("frozen", source["frozen"]), softmax)
