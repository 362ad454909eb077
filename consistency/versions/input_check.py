"""Finds a key that a client has sent and the graph would drop, where that is a mistake.

Chat clients send keys that no graph has ever heard of. Those count only for a graph that has
effects, policies or migrations, or in an edit or a command's update.
"""

from collections.abc import Collection

from langgraph.graph.state import CompiledStateGraph
from pydantic import AliasChoices, AliasPath, BaseModel
from pydantic.fields import FieldInfo

from consistency.checkpoints.shapes import Shape
from consistency.connections import postgres
from consistency.graph import Graph
from consistency.langgraph_private import INTERRUPT
from consistency.runs.order import Order
from consistency.spelling import nearest_hint
from consistency.versions.chain import chain_of, family_of
from consistency.versions.entrances import Entrance, entrances, state_keys
from consistency.versions.operations import AddField, RemoveField, RenameField

LONGEST_KEY = 100
FIELDS_EVER = """
SELECT DISTINCT jsonb_object_keys(description -> 'fields') AS name FROM consistency_graphshape
WHERE graph_id = %(graph_id)s
"""


class InputCheck:
    """For one deployed graph. `acts` says that its code declares effects or policies."""

    def __init__(self, ignored: Collection[str], *, acts: bool) -> None:
        # The second is in a paused run's result, which a client may send back.
        self.ignored, self.acts = {*ignored, INTERRUPT}, acts
        self._fields_ever: set[str] = set()
        self._has_read_shapes = False

    async def mistake_in(
        self, order: Order, graph: Graph, shape: Shape, *, is_placed: bool = False
    ) -> str | None:
        """The first one, in words for the client."""
        self._fields_ever.update(shape.description["fields"])
        for entrance in entrances(order, graph, is_placed=is_placed):
            keys = [key for key in entrance.keys if key not in self.ignored]
            if found := await self._first_dropped(keys, entrance, graph, shape):
                key, why = found
                return (
                    f"{entrance.parameter}: the graph would drop {key[:LONGEST_KEY]!r}. {why} "
                    "To drop it on purpose, list it in the graph's ignore_keys option."
                )
        return None

    async def _first_dropped(
        self, keys: list[str], entrance: Entrance, root: Graph, shape: Shape
    ) -> tuple[str, str] | None:
        """With the reason."""
        graph, fields = entrance.graph, state_keys(entrance.graph) or set()
        hidden = _hidden_by_alias(graph).intersection(keys, entrance.taken or ())
        if hidden and self._is_strict(root):
            return min(hidden), "It has an alias, so its model needs populate_by_name=True."
        taken = fields if entrance.taken is None else entrance.taken
        if not (others := [key for key in keys if key not in taken]):
            return None
        reasons, former = _reasons(entrance, root), await self._former_fields(shape)
        is_edit = entrance.parameter in ("values", "command.update")
        refuses_any = entrance.taken is not None and (is_edit or self._is_strict(root))
        for key in others:
            if key in reasons:
                return key, reasons[key]
            if refuses_any or key in former:
                why = "It is not in the state" + (" any more." if key in former else ".")
                return key, why + nearest_hint(key[:LONGEST_KEY], taken)
        return None

    def _is_strict(self, graph: Graph) -> bool:
        return self.acts or any(map(chain_of, family_of(graph)))

    async def _former_fields(self, shape: Shape) -> set[str]:
        # Once, or each message of a chat client would cost a statement.
        if not self._has_read_shapes:
            rows = await postgres.fetch(FIELDS_EVER, graph_id=shape.graph_id)
            self._fields_ever.update(row.name for row in rows)
            self._has_read_shapes = True
        return self._fields_ever


def _reasons(entrance: Entrance, root: Graph) -> dict[str, str]:
    """By each name that the graph's code knows, why it would not be taken. Later ones win."""
    graph, reasons = entrance.graph, dict[str, str]()
    for each in family_of(root) if entrance.parameter == "values" else ():
        reasons |= dict.fromkeys(state_keys(each) or (), "Only a subgraph has that field.")
    for name, field in _model_fields(graph).items():
        reasons |= dict.fromkeys(_aliases(field), f"LangGraph takes no aliases. Use {name!r}.")
    for old, now in _heirs(graph if chain_of(graph) else root).items():
        reasons[old] = f"It was renamed. Use {now!r}." if now else "A migration has removed it."
    return reasons | dict.fromkeys(state_keys(graph) or (), "It is not in the input schema.")


def _heirs(graph: Graph) -> dict[str, str | None]:
    """By each name that a migration has taken away, the field's name now, if it has one."""
    chain = chain_of(graph)
    heirs: dict[str, str | None] = {}
    for operation in chain.operations if chain else ():
        heirs = {old: now and operation.field_after(now) for old, now in heirs.items()}
        match operation:
            case RenameField(old, new):
                heirs[old] = new
                heirs.pop(new, None)
            case RemoveField(name):
                heirs[name] = None
            case AddField(name):
                heirs.pop(name, None)
    return heirs


def _model_fields(graph: Graph) -> dict[str, FieldInfo]:
    schemas = graph.builder.schemas if isinstance(graph, CompiledStateGraph) else ()
    models = [each for each in schemas if isinstance(each, type) and issubclass(each, BaseModel)]
    return {name: field for each in models for name, field in each.model_fields.items()}


def _aliases(field: FieldInfo) -> list[str]:
    """The keys under which its model looks for the field."""
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias] if alias else []
    return [str(each.path[0]) if isinstance(each, AliasPath) else each for each in choices]


def _hidden_by_alias(graph: Graph) -> set[str]:
    """LangGraph stores these by name, and the model then gives each node their defaults."""
    model = graph.builder.state_schema if isinstance(graph, CompiledStateGraph) else None
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        return set()
    if model.model_config.get("populate_by_name") or model.model_config.get("validate_by_name"):
        return set()
    fields = model.model_fields.items()
    return {name for name, field in fields if name not in (_aliases(field) or [name])}
