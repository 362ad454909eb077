"""A notice in words, for email and Slack."""

import json
import re
from typing import Any

from django.utils.dateparse import parse_datetime
from django.utils.text import Truncator

from portal.notices.models import TEST, Event
from portal.text import exact_time, visible

LONGEST_LINE = 300
MOST_PROPOSAL_LINES = 30
HEADLINES: dict[str, str] = {
    Event.OPENED: "Needs a decision",
    Event.ESCALATED: "Escalated",
    Event.EXPIRED: "Expired",
    Event.SUPERSEDED: "Superseded",
}
# Slack pings only for its own markup, but compatible services also do for these words.
EVERYONE = re.compile(r"@(?=(?:all|channel|everyone|here)\b)", re.IGNORECASE)


def in_words(body: bytes) -> tuple[str, str]:
    """A headline, and the text under it."""
    notice = json.loads(body)
    event, data = notice["type"], notice["data"]
    if event == TEST:
        return "A test from Interlock", _line(f"Sent by {data['sent_by']}.")
    is_open = event in (Event.OPENED, Event.ESCALATED)
    expires_at = parse_datetime(data["expires_at"] or "")
    facts = {
        "Open": data["url"],
        "Decided by": event == Event.DECIDED and data["decided_by"],
        **(_needs(data) if is_open else {}),
        "Expires": is_open and expires_at and exact_time(expires_at),
        "Graph": data["graph_id"],
        "Client": data["client"],
        "Thread": data["thread_id"],
    }
    lines = [_line(f"{label}: {fact}") for label, fact in facts.items() if fact]
    if "proposals" in data:
        lines += ["", *_proposal_lines(data["proposals"])]
    headline = HEADLINES.get(event) or data["verdict"].capitalize()
    return _line(f"{headline}: {data['name']} (action {data['action_id']})"), "\n".join(lines)


def slack_message(body: bytes) -> bytes:
    text = EVERYONE.sub("@\N{ZERO WIDTH SPACE}", "\n".join(in_words(body)))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    plain = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
    return json.dumps({"text": text, **plain}).encode()


def _needs(data: dict[str, Any]) -> dict[str, Any]:
    # A notice that release 0.1.0 wrote has no `still_needs`.
    unmet = data.get("still_needs") or [
        {"groups": data["groups"], "approvals": data["approvals_needed"]}
    ]
    parts = [(each["approvals"], " or ".join(each["groups"])) for each in unmet]
    if len(parts) > 1:
        each = (f"{count} from {who or 'any operators'}" for count, who in parts)
        return {"Approvals needed": ", and ".join(each)}
    ((count, who),) = parts
    return {"For": who, "Approvals needed": count > 1 and count}


def _proposal_lines(proposals: list[dict[str, Any]] | None) -> list[str]:
    """Each line starts with "|", so that a model's text cannot pass for Interlock's own."""
    lines = []
    for each in proposals or ():
        name = f"{each['name']} (refused)" if each["is_refused"] else each["name"]
        lines.append(f"{name}: {each['description']}" if each["description"] else name)
        args = each["args"] if isinstance(each["args"], dict) else {"value": each["args"]}
        lines += [f"  {key}: {json.dumps(arg, ensure_ascii=False)}" for key, arg in args.items()]
    shown = [f"| {_line(line)}" for line in lines[:MOST_PROPOSAL_LINES]]
    is_whole = proposals is not None and len(shown) == len(lines)
    return shown if is_whole else [*shown, "Open the action to see all of it."]


def _line(text: str) -> str:
    return Truncator(visible(text).replace("\n", " ")).chars(LONGEST_LINE)
