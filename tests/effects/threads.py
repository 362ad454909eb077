"""A thread of a graph in `graphs/effects.py`, in memory or on a worker, used in the same way."""

import json
import uuid
from pathlib import Path

from consistency import EffectError, OutcomeUnknown
from consistency.base import payloads
from consistency.base.errors import Invalid
from consistency.base.values.jsonform import to_plain
from consistency.testing import LocalThread
from tests.graphs import effects as graphs
from tests.support.browser import text_of
from tests.support.waiting import wait_for

EFFECTS = """
SELECT effect.*, '/admin/effects/' || effect.id || '/' AS path FROM consistency_effect AS effect
JOIN consistency_thread AS thread ON thread.id = effect.thread_id
WHERE thread.thread_id = %s ORDER BY effect.id
"""
ORDER = {"order": "A1"}


def wish(tools):
    return {"messages": [{"role": "user", "content": tools}]}


class Thread:
    """`run`, `resume` and `settle` return "success", or the error's class and message."""

    def __init__(self, folder, script, settings):
        self.id = str(uuid.uuid4())
        own = {"journal": str(folder / self.id), "script": list(script)}
        self.config = {"configurable": own | settings}
        self.journal = self.config["configurable"]["journal"]

    def calls(self, field="what"):
        """What the provider has seen."""
        path = Path(self.journal)
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line)[field] for line in lines]

    def release(self):
        Path(f"{self.journal}.go").touch()

    def reaches(self, marker):
        wait_for(Path(f"{self.journal}.{marker}").exists, 60)

    def log(self):
        values = self.values()
        if "messages" in values:
            return [each["content"] for each in values["messages"] if each["type"] == "tool"]
        return values.get("log", [])


class InMemory(Thread):
    def __init__(self, folder, graph, *script, **settings):
        super().__init__(folder, script, settings)
        self.local = LocalThread(getattr(graphs, graph), config=self.config)

    def run(self, input=ORDER):
        return self._ending(self.local.run, input)

    def resume(self, answer="yes"):
        return self._ending(self.local.resume, answer)

    def settle(self, happened, result=None):
        try:
            return self._ending(self.local.settle, happened=happened, result=result)
        except Invalid as error:
            return f"Nothing was settled. {error}"

    def values(self):
        return to_plain(self.local.values)

    def statuses(self):
        return [effect.status for effect in self.local.effects]

    def arguments(self):
        return [effect.arguments for effect in self.local.effects]

    def _ending(self, work, *args, **kwargs):
        try:
            work(*args, **kwargs)
        except (OutcomeUnknown, EffectError, graphs.NotPerformed, PermissionError) as error:
            return f"{type(error).__name__}: {error}"
        return "success"


class OnWorker(Thread):
    def __init__(self, rig, graph, *script, headers=None, **settings):
        super().__init__(rig.folder, script, settings)
        self.rig, self.graph, self.headers = rig, graph, headers

    def start(self, input=ORDER, **options):
        if "command" not in options:
            options["input"] = input
        options |= {"thread": self.id, "config": self.config, "headers": self.headers}
        self.last = self.rig.start(self.graph, **options)
        return self

    def run(self, input=ORDER):
        return self.start(input).ending()

    def resume(self, answer="yes"):
        return self.start(command={"resume": answer}).ending()

    def settle(self, happened, result=None):
        effect = next(each for each in self.effects() if each.status == "unknown")
        fields = {"verdict": "done", "answer": json.dumps(result)}
        reply = self.rig.operator.post(
            effect.path, **(fields if happened else {"verdict": "not_done"})
        )
        return self.ending() if reply.is_success else text_of(reply)

    def ending(self):
        """Of the run that started last, once none is under way."""
        wait_for(lambda: self.row().status != "busy", 60, "the thread settles")
        (run,) = self.rig.sql("SELECT * FROM consistency_run WHERE id = %s", self.row().last_run)
        failure = payloads.load(run.outcome)["failure"] if run.outcome else None
        return "{error}: {message}".format(**failure) if failure else run.status

    def row(self):
        return self.rig.sql("SELECT * FROM consistency_thread WHERE thread_id = %s", self.id)[0]

    def run_page(self):
        return f"/admin/consistency/run/{self.last.row().id}/change/"

    def values(self):
        return self.last.state()["values"]

    def effects(self):
        return self.rig.sql(EFFECTS, self.id)

    def statuses(self):
        return [effect.status for effect in self.effects()]

    def arguments(self):
        return [payloads.load(effect.arguments) for effect in self.effects()]
