"""A thread on Interlock, used through the stock client."""

import json
import uuid

import httpx

from tests.generators.differential.journal import Journal
from tests.generators.differential.seen import Failed, Refused, Reply, Seen, Step

GRAPH = "generated"
NO_SUCH_QUESTION = "0" * 32


class ServedThread:
    def __init__(self, sdk, plan, folder):
        self.sdk, self.id = sdk, str(uuid.uuid4())
        self.journal = Journal(folder / self.id)
        self.config = {
            "configurable": {"plan": json.dumps(plan), "journal": str(self.journal.path)}
        }
        self.state, self.checkpoints, self.last_run = None, [], None
        # The last reply as it came, for a failure's report.
        self.raw = None

    async def create(self):
        await self.sdk.threads.create(thread_id=self.id)

    async def send(self, command):
        self.journal.break_node(command.broken)
        try:
            if command.edit is not None:
                await self.sdk.threads.update_state(
                    self.id, command.edit, as_node=command.as_node, checkpoint=self._place(command)
                )
                return Reply(None)
            result = self.raw = await (self._retry() if command.is_retry else self._run(command))
        except httpx.HTTPStatusError as error:
            self.raw = error.response.text
            return Reply(Refused(error.response.status_code))
        if "__error__" in result:
            return Reply(Failed(result["__error__"]["error"]))
        values = {key: value for key, value in result.items() if key != "__interrupt__"}
        return Reply(values, _texts(result.get("__interrupt__", [])))

    async def look(self):
        """Read it in every way that a client can, and check that they agree."""
        threads = self.sdk.threads
        state = self.state = await threads.get_state(self.id, subgraphs=True)
        thread = await threads.get(self.id)
        assert (thread["values"] or {}) == state["values"], "get and state differ"
        if thread["status"] == "error":
            assert await threads.search(ids=[self.id]) == [thread], "search and get differ"
        asked = [each for task in thread["interrupts"].values() for each in task]
        assert _texts(asked) == _texts(state["interrupts"]), "get and state differ"
        questions = _texts(state["interrupts"])
        return Seen(thread["status"], state["values"], state["next"], questions, _subgraphs(state))

    async def read_history(self):
        history = await self.sdk.threads.get_history(self.id, limit=1000)
        steps = [each for each in reversed(history) if each["metadata"]["source"] != "fork"]
        self.checkpoints = [each["checkpoint"] for each in steps]
        return [Step(each["metadata"]["source"], each["values"], each["next"]) for each in steps]

    async def _run(self, command):
        parts = {"resume": self._resume(command), "update": command.update, "goto": command.goto}
        return await self.sdk.runs.wait(
            self.id,
            GRAPH,
            input=command.input,
            command={key: value for key, value in parts.items() if value is not None} or None,
            checkpoint=self._place(command),
            config=self.config,
            raise_error=False,
            on_run_created=lambda run: setattr(self, "last_run", run["run_id"]),
        )

    async def _retry(self):
        run = await self.sdk.http.post(f"/threads/{self.id}/runs/{self.last_run}/retry", json={})
        self.last_run = run["run_id"]
        return await self.sdk.runs.join(self.id, self.last_run)

    def _resume(self, command):
        if not command.answers:
            return None
        if command.is_bare:
            return next(iter(command.answers.values()))
        asked = [each for each in self.state["interrupts"] if each["value"] in command.answers]
        return {each["id"]: command.answers[each["value"]] for each in asked} or {
            NO_SUCH_QUESTION: 5
        }

    def _place(self, command):
        if command.inside:
            task = next(each for each in self.state["tasks"] if each["name"] == command.inside)
            return task["state"]["checkpoint"]
        return None if command.at is None else self.checkpoints[command.at]


def _texts(interrupts):
    return sorted(each["value"] for each in interrupts)


def _subgraphs(state):
    return [
        (task["name"], inner["values"], inner["next"], _subgraphs(inner))
        for task in state["tasks"]
        if (inner := task["state"]) and task["result"] is None
    ]
