"""The pauses with which agents ask about their tool calls."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from consistency.approvals.answers import check_schema, fits
from consistency.approvals.kind import END_TURN, Edits, Kind, Proposal, description_in, has
from consistency.base.errors import Invalid
from consistency.base.values.jsonform import to_plain

ACTION_SCHEMA = {"type": "object", "properties": {"args": {"type": "object"}}, "required": ["args"]}


class ToolBatch(Kind):
    """`HumanInTheLoopMiddleware`, which asks about all of a message's tool calls at once."""

    key = "tool_batch"

    def matches(self) -> bool:
        return (
            has(self.value, action_requests=list, review_configs=list)
            and all(has(call, name=str, args=dict) for call in self.value["action_requests"])
            and all(
                has(review, action_name=str, allowed_decisions=list)
                for review in self.value["review_configs"]
            )
        )

    def proposals(self) -> list[Proposal]:
        return [
            Proposal(
                call["name"],
                call["args"],
                description_in(call),
                is_editable="edit" in self._allowed(call),
                schema=self._review(call).get("args_schema"),
                is_refusable="reject" in self._allowed(call) and len(self._calls) > 1,
            )
            for call in self._calls
        ]

    def approval(self) -> Any:
        return {"decisions": [{"type": "approve"} for _ in self._calls]}

    def rejection(self, comment: str) -> Any:
        if any("reject" not in self._allowed(call) for call in self._calls):
            return END_TURN
        return {"decisions": [_rejection(comment) for _ in self._calls]}

    def response(self, text: str) -> Any:
        if any("respond" not in self._allowed(call) for call in self._calls):
            return None
        return {"decisions": [{"type": "respond", "message": text} for _ in self._calls]}

    def checked(self, answer: Any, by: str, comment: str) -> Any:
        decisions = {
            "type": "array",
            "prefixItems": [_decision_schema(self._allowed(call)) for call in self._calls],
        }
        schema = {"type": "object", "properties": {"decisions": decisions}}
        check_schema(answer, schema | {"required": ["decisions"]})
        if len(answer["decisions"]) != len(self._calls):
            raise Invalid(f"Send one decision for each of the {len(self._calls)} tool calls.")
        for proposal, decision in zip(self.proposals(), answer["decisions"], strict=True):
            if decision["type"] == "edit" and decision["edited_action"]["name"] == proposal.name:
                check_schema(decision["edited_action"]["args"], proposal.schema)
        return answer

    def proposals_in(self, answer: Any) -> list[Proposal]:
        return list(map(_decided, self.proposals(), answer["decisions"]))

    def _edited(self, answer: Any, edits: Edits, refused: Collection[int], comment: str) -> Any:
        decisions, proposals = list(answer["decisions"]), self.proposals_in(answer)
        for number, changes in edits.items():
            decisions[number] = _edit(proposals[number], changes)
        for number in refused:
            if not proposals[number].is_refused:
                decisions[number] = _rejection(comment)
        return {"decisions": decisions}

    @property
    def _calls(self) -> list[dict[str, Any]]:
        return list(self.value["action_requests"])

    def _review(self, call: dict[str, Any]) -> dict[str, Any]:
        reviews = self.value["review_configs"]
        return next((each for each in reviews if each["action_name"] == call["name"]), {})

    def _allowed(self, call: dict[str, Any]) -> list[str]:
        return list(self._review(call).get("allowed_decisions", ["approve", "edit", "reject"]))


class ToolCall(Kind):
    """`HumanInTheLoopMiddleware` with `interrupt_mode="per_call"`."""

    key = "tool_call"

    def matches(self) -> bool:
        return has(self.value, name=str, args=dict) and self.value.get("type") == "tool_approval"

    def proposals(self) -> list[Proposal]:
        call, schema = self.value, self.question.response_schema or {}
        is_editable = "edited_action" in str(schema) or not schema
        return [Proposal(call["name"], call["args"], description_in(call), is_editable)]

    def approval(self) -> Any:
        return {"type": "approve"}

    def rejection(self, comment: str) -> Any:
        answer = _rejection(comment)
        return answer if fits(answer, self.question.response_schema) else END_TURN

    def response(self, text: str) -> Any:
        answer, schema = {"type": "respond", "message": text}, self.question.response_schema
        return answer if schema and fits(answer, schema) else None

    def checked(self, answer: Any, by: str, comment: str) -> Any:
        check_schema(answer, _decision_schema(["approve", "edit", "reject", "respond"]))
        return super().checked(answer, by, comment)

    def proposals_in(self, answer: Any) -> list[Proposal]:
        return [_decided(self.proposals()[0], answer)]

    def _edited(self, answer: Any, edits: Edits, refused: Collection[int], comment: str) -> Any:
        return _edit(self.proposals_in(answer)[0], edits[0])


class AgentInbox(Kind):
    """The Agent Inbox shape, alone or in a list. The answer is always a list."""

    key = "agent_inbox"

    def matches(self) -> bool:
        return bool(self._requests) and all(
            has(request, action_request=dict, config=dict)
            and has(request["action_request"], action=str)
            for request in self._requests
        )

    def proposals(self) -> list[Proposal]:
        return [
            Proposal(
                each["action_request"]["action"],
                args := each["action_request"].get("args"),
                description_in(each),
                is_editable="edit" in self._allowed(each) and isinstance(args, dict),
                is_refusable="ignore" in self._allowed(each) and len(self._requests) > 1,
            )
            for each in self._requests
        ]

    def approval(self) -> Any:
        return [{"type": "accept", "args": each["action_request"]} for each in self._requests]

    def rejection(self, comment: str) -> Any:
        if all("ignore" in self._allowed(request) for request in self._requests):
            return [{"type": "ignore", "args": None} for _ in self._requests]
        return END_TURN

    def response(self, text: str) -> Any:
        if any("response" not in self._allowed(request) for request in self._requests):
            return None
        return [{"type": "response", "args": text} for _ in self._requests]

    def checked(self, answer: Any, by: str, comment: str) -> Any:
        responses = [
            {
                "type": "object",
                "properties": {"type": {"enum": allowed}},
                "required": ["type"],
                "if": {"properties": {"type": {"const": "edit"}}},
                "then": {"properties": {"args": ACTION_SCHEMA}, "required": ["args"]},
            }
            for allowed in map(self._allowed, self._requests)
        ]
        count = {"minItems": len(responses), "maxItems": len(responses)}
        check_schema(to_plain(answer), {"type": "array", "prefixItems": responses, **count})
        return answer

    def proposals_in(self, answer: Any) -> list[Proposal]:
        proposals = self.proposals()
        for number, response in enumerate(answer):
            if response["type"] not in ("accept", "edit"):
                proposals[number] = replace(proposals[number], is_refused=True)
            elif has(action := response.get("args"), args=dict):
                # An "accept" can carry arguments too, and a node may act on them as on an edit.
                name = action.get("action", proposals[number].name)
                proposals[number] = replace(proposals[number], name=name, args=action["args"])
        return proposals

    def _edited(self, answer: Any, edits: Edits, refused: Collection[int], comment: str) -> Any:
        responses, proposals = list(answer), self.proposals_in(answer)
        for number, changes in edits.items():
            action = {
                "action": proposals[number].name,
                "args": _changed(proposals[number], changes),
            }
            responses[number] = {"type": "edit", "args": action}
        for number in refused:
            responses[number] = {"type": "ignore", "args": None}
        return responses

    @property
    def _requests(self) -> list[Any]:
        return list(self.value) if isinstance(self.value, list | tuple) else [self.value]

    def _allowed(self, request: dict[str, Any]) -> list[str]:
        flags = {"accept": "accept", "edit": "edit", "response": "respond", "ignore": "ignore"}
        return [kind for kind, flag in flags.items() if request["config"].get(f"allow_{flag}")]


def _changed(proposal: Proposal, changes: Mapping[str, Any]) -> dict[str, Any]:
    known = {*proposal.args, *(proposal.schema or {}).get("properties", ())}
    if unknown := changes.keys() - known:
        raise Invalid(f"The action has no argument {min(unknown)!r}.")
    return {**proposal.args, **changes}


def _edit(proposal: Proposal, changes: Mapping[str, Any]) -> dict[str, Any]:
    action = {"name": proposal.name, "args": _changed(proposal, changes)}
    return {"type": "edit", "edited_action": action}


def _rejection(comment: str) -> dict[str, str]:
    return {"type": "reject", "message": comment} if comment else {"type": "reject"}


def _decided(proposal: Proposal, decision: dict[str, Any]) -> Proposal:
    if decision["type"] == "edit":
        action = decision["edited_action"]
        return replace(proposal, name=action["name"], args=action["args"])
    return replace(proposal, is_refused=decision["type"] != "approve")


def _decision_schema(allowed: list[str]) -> dict[str, Any]:
    action = {
        "type": "object",
        "properties": {"name": {"type": "string"}, "args": {"type": "object"}},
        "required": ["name", "args"],
    }
    needs = {"edit": "edited_action", "respond": "message"}
    return {
        "type": "object",
        "properties": {
            "type": {"enum": allowed},
            "message": {"type": "string"},
            "edited_action": action,
        },
        "required": ["type"],
        "allOf": [
            {"if": {"properties": {"type": {"const": kind}}}, "then": {"required": [field]}}
            for kind, field in needs.items()
        ],
    }
