"""A thread on plain LangGraph and its in-memory saver."""

import json
import uuid

from langgraph import types
from langgraph.checkpoint.memory import InMemorySaver

from tests.generators.differential.graphs import build
from tests.generators.differential.journal import Journal
from tests.generators.differential.seen import Failed, Refused, Reply, Seen, Step

THREAD = "plain"


class PlainThread:
    saver_class = InMemorySaver

    def __init__(self, plan, folder):
        self.plan, self.saver = plan, self.saver_class()
        self.journal = Journal(folder / uuid.uuid4().hex)
        graph = build(json.dumps(plan), str(self.journal.path))
        self.graph = graph.copy({"checkpointer": self.saver})
        self.config = {"configurable": {"thread_id": THREAD}}
        # From the results, since a snapshot does not show what an error handler has asked.
        self.asked = []
        self.status = "idle"
        # As of the last `look`. The steps are the history, oldest first, without forks' copies.
        self.snapshot, self.history, self.steps, self.seen = None, [], [], None

    async def send(self, command):
        self.journal.break_node(command.broken)
        return await (self.run(command) if command.edit is None else self.edit(command))

    async def run(self, command):
        try:
            result = await self.invoke(command) or {}
        except Exception as error:
            self.status = "error"
            return Reply(Failed(type(error).__name__))
        self.asked = result.pop("__interrupt__", [])
        self.status = "interrupted" if (await self.current()).next else "idle"
        return Reply(result, self.questions)

    async def invoke(self, command):
        return await self.graph.ainvoke(self._input(command), self.place(command))

    async def edit(self, command):
        try:
            await self.graph.aupdate_state(self.place(command), command.edit, command.as_node)
        except Exception:
            return Reply(Refused(422))
        self.asked = []
        return Reply(None)

    async def current(self):
        return await self.graph.aget_state(self.config, subgraphs=True)

    async def look(self):
        now = self.snapshot = await self.current()
        self.history = [each async for each in self.graph.aget_state_history(self.config)]
        self.steps = [each for each in reversed(self.history) if each.metadata["source"] != "fork"]
        self.seen = Seen(self.status, now.values, list(now.next), self.questions, _subgraphs(now))
        return self.seen

    def read_history(self):
        return [Step(each.metadata["source"], each.values, list(each.next)) for each in self.steps]

    @property
    def questions(self):
        return sorted(each.value for each in self.asked)

    @property
    def paused_subgraphs(self):
        """Those with one task, whose name is then enough to find it."""
        names = [task.name for task in self.snapshot.tasks]
        return {
            task.name: task.state.config
            for task in self.snapshot.tasks
            if task.state and task.state.next and names.count(task.name) == 1 and not task.error
        }

    def place(self, command):
        if command.inside:
            return self.paused_subgraphs[command.inside]
        return self.config if command.at is None else self.steps[command.at].config

    def _input(self, command):
        if not (command.answers or command.steers):
            return command.input
        answers = command.answers or {}
        resume = {each.id: answers[each.value] for each in self.asked if each.value in answers}
        goto = [
            each if isinstance(each, str) else types.Send(each["node"], each["input"])
            for each in command.goto or ()
        ]
        order = types.Command(resume=resume or None, update=command.update, goto=goto)
        return order if resume or command.steers else None


def _subgraphs(snapshot):
    return [
        (task.name, inner.values, list(inner.next), _subgraphs(inner))
        for task in snapshot.tasks
        if (inner := task.state) and task.result is None
    ]
