"""Random commands, each chosen by where the reference thread stands."""

from dataclasses import dataclass
from typing import Any

from tests.generators.differential.plans import LARGE, can_be_sent_to, nodes_in


@dataclass
class Command:
    """A run, unless it has `edit`. A run with nothing set goes on from where the thread is."""

    input: Any = None
    # Answers by the text of their questions. With `is_bare` the one answer is sent without its id.
    answers: dict | None = None
    is_bare: bool = False
    update: dict | None = None
    goto: list | None = None
    is_retry: bool = False
    edit: dict | None = None
    as_node: str | None = None
    # The paused subgraph that is edited.
    inside: str | None = None
    # Where it forks: a place in the history, counted from the oldest.
    at: int | None = None
    # The node that has an outage meanwhile.
    broken: str | None = None

    def __repr__(self):
        given = {k: v for k, v in vars(self).items() if v is not None and v is not False}
        return f"Command({', '.join(f'{key}={value!r}' for key, value in given.items())})"

    @property
    def resumes(self):
        """Whether the run takes up the thread's unfinished step."""
        return self.input is None and self.edit is None

    @property
    def steers(self):
        return bool(self.update or self.goto)

    @property
    def targets(self):
        return {each if isinstance(each, str) else each["node"] for each in self.goto or ()}


def random_command(random, plan, thread):
    choices = {_input: 1, _bad_input: 0.5}
    if thread.steps:
        seen = thread.seen
        is_unfinished = seen.status != "idle" or bool(seen.next)
        choices |= {_goto: 1, _update: 0.5, _edit: 1.7, _fork: 1.5, _mistake: 0.6}
        choices[_go_on] = 4 if is_unfinished and not seen.questions else 0.4
        choices[_answer] = 7 if seen.questions else 0
        choices[_retry] = 2 if thread.can_retry else 0
        choices[_edit_inside] = 2 if thread.paused_subgraphs else 0
    else:
        choices[_input] = 6
    (choose,) = random.choices(list(choices), list(choices.values()))
    command = choose(random, plan, thread)
    fragile = [name for name, node in nodes_in(plan).items() if node.get("fails") == "in outage"]
    if fragile and command.edit is None and random.random() < 0.5:
        command.broken = random.choice(fragile)
    return command


def _values(random, word):
    return random.choice(({"log": [word]}, {"amount": 5}, {"amount": LARGE, "log": [word]}))


def _bad_values(random):
    return random.choice(({"amount": "x"}, {"log": 7}, {"amount": None}, {"laps": ["x"]}))


def _input(random, plan, thread):
    extra = {"unknown": 1} if random.random() < 0.1 else {}
    return Command(input={"amount": random.choice((5, LARGE)), "log": ["input"], **extra})


def _bad_input(random, plan, thread):
    return Command(input=random.choice(({}, "text", [1], _bad_values(random), _bad_values(random))))


def _go_on(random, plan, thread):
    return Command()


def _retry(random, plan, thread):
    return Command(is_retry=True)


def _answer(random, plan, thread):
    asked = sorted(set(thread.seen.questions))
    chosen = random.sample(asked, random.randint(1, len(asked)))
    answers = {each: random.choice((5, LARGE, 5, LARGE, 0, 7, 7, "x")) for each in chosen}
    command = Command(answers=answers)
    command.is_bare = len(thread.seen.questions) == 1 and random.random() < 0.4
    if random.random() < 0.12:
        command.update = _values(random, "with answer")
    return command


def _update(random, plan, thread):
    return Command(update=_values(random, "update"))


def _goto(random, plan, thread):
    name = random.choice(list(plan["nodes"]))
    target = name
    if can_be_sent_to(plan["nodes"][name]) and random.random() < 0.3:
        target = {"node": name, "input": {"amount": LARGE, "log": ["sent by client"]}}
    return Command(goto=[target], update=_values(random, "goto") if random.random() < 0.3 else None)


def _edit(random, plan, thread):
    as_node = random.choice((None, random.choice(list(plan["nodes"]))))
    return Command(edit=_values(random, "edit"), as_node=as_node)


def _edit_inside(random, plan, thread):
    name = random.choice(sorted(thread.paused_subgraphs))
    return Command(**vars(_edit(random, plan["nodes"][name]["graph"], thread)) | {"inside": name})


def _fork(random, plan, thread):
    command = random.choice((_go_on, _go_on, _go_on, _edit, _edit, _input, _goto))
    command = command(random, plan, thread)
    command.at = random.randrange(len(thread.steps))
    return command


def _mistake(random, plan, thread):
    return random.choice(
        (
            Command(edit={"amuont": 5}),
            Command(update={"amuont": 5}),
            Command(edit=_bad_values(random)),
            Command(edit={"amount": 5}, as_node="nowhere"),
            Command(update=_bad_values(random)),
            Command(goto=["nowhere"]),
            Command(answers={"never asked": 5}),
        )
    )
