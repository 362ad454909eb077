"""A report as text and as JSON."""

from collections.abc import Iterator
from typing import Any

from portal.review.report import Finding, Place, Report


def as_text(report: Report) -> Iterator[str]:
    yield report.graph
    if report.error:
        yield f"  Not audited. {report.error}"
        return
    width = max((len(each.name) for each in [*report.nodes, *report.fields]), default=0)  # type: ignore[attr-defined]
    yield "  Nodes"
    for node in report.nodes:
        yield f"    {node.name:{width}}  {node.kind:14}  {node.place or ''}".rstrip()
    if report.fields:
        yield "  Fields"
    for row in report.fields:
        writers = f"written by {', '.join(row.writers)}" if row.writers else "no writer seen"
        yield f"    {row.name:{width}}  {row.merge:14}  {writers}"
    if report.findings:
        yield "  Findings"
    for finding in report.findings:
        yield f"    {finding.place}: {finding.severity} [{finding.rule}] in {finding.node}"
        yield f"      {finding.reason}"
        yield f"      Fix: {finding.fix}"
    if report.gaps:
        yield "  Not analysed"
    for gap in report.gaps:
        yield f"    {gap.node or report.graph}: {gap.reason} {gap.place or ''}".rstrip()


def as_json(report: Report) -> dict[str, Any]:
    return {
        "name": report.graph,
        "error": report.error,
        "nodes": [{"name": n.name, "kind": n.kind, **_place(n.place)} for n in report.nodes],
        "fields": [vars(each) for each in report.fields],
        "findings": [_finding(each) for each in report.findings],
        "silenced": [_finding(each) for each in report.silenced],
        "not_analysed": [
            {"node": g.node, "reason": g.reason, **_place(g.place)} for g in report.gaps
        ],
    }


def _finding(finding: Finding) -> dict[str, Any]:
    names = ("rule", "severity", "node", "reason", "fix")
    return {name: getattr(finding, name) for name in names} | _place(finding.place)


def _place(place: Place | None) -> dict[str, Any]:
    return vars(place) if place else {"file": None, "line": None}
