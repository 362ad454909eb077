"""What the audit says about a graph."""

import linecache
import re
from dataclasses import dataclass, field
from pathlib import Path

FIXES = {
    "parallel-write": "Give the field a reducer, as in Annotated[list, operator.add], or have "
    "each branch write a field of its own.",
    "unknown-key": "Add the field to the state schema, or leave it out of the update.",
    "doubled-field": "Return only what is new, or wrap the whole value in Overwrite(...).",
    "unprotected-effect": "Declare it with @idempotent_node or @idempotent_call, or protect tools "
    "with idempotent_tools(...).",
    "effect-before-interrupt": "Move the call to a node after the question, or into an "
    "@idempotent_call function.",
    "impure-node": "Remove @pure_node, or move the call to a node of its own.",
    "swallowed-interrupt": "Ask outside the block, catch something narrower, or put "
    "`except GraphBubbleUp: raise` first.",
    "routing-io": "Make the call in a node, store the outcome in a field, and route on that.",
    "routing-on-text": "Have the node store an explicit signal in a field, and route on that.",
    "unclassified": "Declare it with @pure_node, @llm_node or @idempotent_node, if one fits.",
}
SILENCER = re.compile(r"#\s*audit:\s*ignore\s*\[([^\]]*)\]")


@dataclass(frozen=True, order=True)
class Place:
    file: str
    line: int

    def __str__(self) -> str:
        file, here = Path(self.file), Path.cwd()
        return f"{file.relative_to(here) if file.is_relative_to(here) else file}:{self.line}"

    def silences(self, rule: str) -> bool:
        """Whether `# audit: ignore[rule]` is on this line, or alone on the line above."""
        above = linecache.getline(self.file, self.line - 1).strip()
        text = linecache.getline(self.file, self.line) + (above if above.startswith("#") else "")
        return any(rule in re.split(r"[\s,]+", rules) for rules in SILENCER.findall(text))


@dataclass(frozen=True, order=True)
class Finding:
    place: Place
    rule: str
    node: str
    reason: str

    @property
    def fix(self) -> str:
        return FIXES[self.rule]

    @property
    def severity(self) -> str:
        return "info" if self.rule == "unclassified" else "problem"


@dataclass(frozen=True)
class Gap:
    """Something that could not be analysed."""

    node: str
    reason: str
    place: Place | None = None


@dataclass(frozen=True)
class NodeRow:
    name: str
    kind: str
    place: Place | None


@dataclass(frozen=True)
class FieldRow:
    name: str
    merge: str
    writers: list[str]


@dataclass
class Report:
    """A subgraph's nodes and fields are named `node/name`."""

    graph: str
    nodes: list[NodeRow] = field(default_factory=list)
    fields: list[FieldRow] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    silenced: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    #: Why the graph could not be audited at all.
    error: str | None = None

    @property
    def problems(self) -> list[Finding]:
        return [each for each in self.findings if each.severity == "problem"]

    def add(self, finding: Finding, *also_silenced_at: Place) -> None:
        is_silenced = any(at.silences(finding.rule) for at in (finding.place, *also_silenced_at))
        findings = self.silenced if is_silenced else self.findings
        if finding not in findings:
            findings.append(finding)
