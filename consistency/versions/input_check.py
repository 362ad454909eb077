"""Finds keys in a client's request that the graph would drop, and that look like mistakes.

Chat clients send extra keys as a matter of course. A key that the graph has never had is therefore
a mistake only in an edit, a command's update, or a graph with effects, policies or migrations.
"""

from collections.abc import Collection

from langgraph.graph.state import CompiledStateGraph
from pydantic import AliasChoices, AliasPath, BaseModel
from pydantic.fields import FieldInfo

from consistency.base.connections import postgres
from consistency.base.graph import Graph
from consistency.base.langgraph_internals.names import INTERRUPT
from consistency.base.spelling import nearest_hint
from consistency.records.graph_schemas import GraphSchema
from consistency.records.runs.spec import RunSpec
from consistency.versions.chain import chain_of, family_of
from consistency.versions.input_targets import InputTarget, input_targets, state_keys
from consistency.versions.operations import AddField, RemoveField, RenameField

LONGEST_KEY = 100
FIELDS_EVER = """
SELECT DISTINCT jsonb_object_keys(description -> 'fields') AS name FROM consistency_graphshape
WHERE graph_id = %(graph_id)s
"""


class InputCheck:
    """For one deployed graph. `acts` says that its code declares effects or policies."""

    def __init__(self, ignored: Collection[str], *, acts: bool) -> None:
        # INTERRUPT is a key of a paused run's result, which a client may send back as input.
        self.ignored, self.acts = {*ignored, INTERRUPT}, acts
        self._fields_ever: set[str] = set()
        self._has_read_schemas = False

    async def mistake_in(
        self, spec: RunSpec, graph: Graph, schema: GraphSchema, *, is_placed: bool = False
    ) -> str | None:
        """Return an error message for the first mistaken key, or None."""
        self._fields_ever.update(schema.description["fields"])
        for input_target in input_targets(spec, graph, is_placed=is_placed):
            keys = [key for key in input_target.keys if key not in self.ignored]
            if found := await self._first_dropped(keys, input_target, graph, schema):
                key, why = found
                return (
                    f"{input_target.parameter}: the graph would drop {key[:LONGEST_KEY]!r}. {why} "
                    "To drop it on purpose, list it in the graph's ignore_keys option."
                )
        return None

    async def _first_dropped(
        self, keys: list[str], input_target: InputTarget, root: Graph, schema: GraphSchema
    ) -> tuple[str, str] | None:
        """Return the first key that would be dropped, and the reason."""
        graph, fields = input_target.graph, state_keys(input_target.graph) or set()
        hidden = _hidden_by_alias(graph).intersection(keys, input_target.taken or ())
        if hidden and self._is_strict(root):
            return min(hidden), "It has an alias, so its model needs populate_by_name=True."
        taken = fields if input_target.taken is None else input_target.taken
        if not (others := [key for key in keys if key not in taken]):
            return None
        reasons, former = _reasons(input_target, root), await self._former_fields(schema)
        is_edit = input_target.parameter in ("values", "command.update")
        refuses_any = input_target.taken is not None and (is_edit or self._is_strict(root))
        for key in others:
            if key in reasons:
                return key, reasons[key]
            if refuses_any or key in former:
                why = "It is not in the state" + (" any more." if key in former else ".")
                return key, why + nearest_hint(key[:LONGEST_KEY], taken)
        return None

    def _is_strict(self, graph: Graph) -> bool:
        return self.acts or any(map(chain_of, family_of(graph)))

    async def _former_fields(self, schema: GraphSchema) -> set[str]:
        # Read only once, or each message from a chat client would cost a query.
        if not self._has_read_schemas:
            rows = await postgres.fetch(FIELDS_EVER, graph_id=schema.graph_id)
            self._fields_ever.update(row.name for row in rows)
            self._has_read_schemas = True
        return self._fields_ever


def _reasons(input_target: InputTarget, root: Graph) -> dict[str, str]:
    """Map each name known to the code to why it would be dropped. Later reasons take priority."""
    graph, reasons = input_target.graph, dict[str, str]()
    for each in family_of(root) if input_target.parameter == "values" else ():
        reasons |= dict.fromkeys(state_keys(each) or (), "Only a subgraph has that field.")
    for name, field in _model_fields(graph).items():
        reasons |= dict.fromkeys(_aliases(field), f"LangGraph takes no aliases. Use {name!r}.")
    for old, now in _current_names(graph if chain_of(graph) else root).items():
        reasons[old] = f"It was renamed. Use {now!r}." if now else "A migration has removed it."
    return reasons | dict.fromkeys(state_keys(graph) or (), "It is not in the input schema.")


def _current_names(graph: Graph) -> dict[str, str | None]:
    """Map each renamed field to its current name, and each removed field to None."""
    chain = chain_of(graph)
    names: dict[str, str | None] = {}
    for operation in chain.operations if chain else ():
        names = {old: now and operation.field_after(now) for old, now in names.items()}
        match operation:
            case RenameField(old, new):
                names[old] = new
                names.pop(new, None)
            case RemoveField(name):
                names[name] = None
            case AddField(name):
                names.pop(name, None)
    return names


def _model_fields(graph: Graph) -> dict[str, FieldInfo]:
    schemas = graph.builder.schemas if isinstance(graph, CompiledStateGraph) else ()
    models = [each for each in schemas if isinstance(each, type) and issubclass(each, BaseModel)]
    return {name: field for each in models for name, field in each.model_fields.items()}


def _aliases(field: FieldInfo) -> list[str]:
    """The keys under which Pydantic looks for the field."""
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias] if alias else []
    return [str(each.path[0]) if isinstance(each, AliasPath) else each for each in choices]


def _hidden_by_alias(graph: Graph) -> set[str]:
    """Fields that LangGraph stores by name but Pydantic reads by alias, so nodes get defaults."""
    model = graph.builder.state_schema if isinstance(graph, CompiledStateGraph) else None
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        return set()
    if model.model_config.get("populate_by_name") or model.model_config.get("validate_by_name"):
        return set()
    fields = model.model_fields.items()
    return {name for name, field in fields if name not in (_aliases(field) or [name])}
