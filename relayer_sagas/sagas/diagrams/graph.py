"""A process, with the formats that it can be written in."""

from dataclasses import dataclass

from relayer_sagas.sagas.diagrams.process import Process


@dataclass(frozen=True)
class SagaGraph(Process):
    """One saga's process: as declared, as observed in its history, or both at once."""

    def mermaid(self) -> str:
        """A Mermaid flowchart."""
        from relayer_sagas.sagas.diagrams.text import mermaid

        return mermaid(self)

    def dot(self) -> str:
        """A Graphviz digraph."""
        from relayer_sagas.sagas.diagrams.text import dot

        return dot(self)

    def svg(self) -> str:
        """A picture that needs no other program or file."""
        from relayer_sagas.sagas.diagrams.svg import svg

        return svg(self)
