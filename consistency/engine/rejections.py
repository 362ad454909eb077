"""Stops a node that goes on without asking again the question that was rejected.

A resumed node runs from its start. After a deploy or an edit, `if amount > limit: interrupt(...)`
may no longer ask, and the node would then do what a person has refused.
"""

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config

from consistency.approvals.addressing import AskedQuestions
from consistency.base.langgraph_internals.names import CONFIG_KEY_TASK_ID, ERROR, INTERRUPT, RESUME
from consistency.effects.errors import EffectError
from consistency.effects.ledger import Ledger
from consistency.records.question import Answer
from consistency.storage.checkpoints.hooks import SaverHook, Writes

MAY_BE_REJECTED = (
    "Nothing was sent. The node no longer asks the question that was answered, and the answer "
    "may have been a no. To go on without that answer, start a run with no input."
)


class UnheardRejection(Exception):
    pass


class Rejections(SaverHook):
    def __init__(self, ledger: Ledger, asked: AskedQuestions) -> None:
        self.ledger, self.asked = ledger, asked
        self._by_task: dict[str, list[Answer]] = {}
        ledger.check_new_call = self._check_new_call

    def expect(self, answers: list[Answer]) -> None:
        self._by_task = {}
        for answer in answers:
            place = answer["place"]
            has_changed = place.get("is_before_edit") or "crossed" in place
            may_be_no = answer.get("is_no") or (answer.get("may_be_no") and has_changed)
            # A question without an address came from a remote or unsaved subgraph, not the task.
            if may_be_no and "address" in place:
                self._by_task.setdefault(place["task_id"], []).append(answer)

    def before_writes(
        self, config: RunnableConfig, writes: Writes, task_id: str, task_path: str
    ) -> Writes:
        for answer in self._by_task.get(task_id, ()):
            written = dict(writes)
            # A task's RESUME write lists the answers that the task has read.
            is_unread = len(written.get(RESUME, ())) <= answer["place"]["answered"]
            if answer.get("is_no") and is_unread and not written.keys() & {ERROR, INTERRUPT}:
                self.ledger.fail(UnheardRejection())
        return writes

    def _check_new_call(self) -> None:
        config = get_config()
        for answer in self._by_task.get(config["configurable"][CONFIG_KEY_TASK_ID], ()):
            place = answer["place"]
            # The tool calls of one `ToolNode` run side by side, each with its own question.
            is_own = place["address"].get("tool_call") == config["metadata"].get("lc_tool_call_id")
            if is_own and not self.asked.has_taken(config, place["answered"]):
                error = UnheardRejection() if answer.get("is_no") else EffectError(MAY_BE_REJECTED)
                raise self.ledger.fail(error)
