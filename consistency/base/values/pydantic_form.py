"""The form of pydantic models, messages among them. Rebuilding one runs no validator."""

import functools
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from consistency.base.values.errors import UnstorableValue, changed_kind, label
from consistency.base.values.layout import is_empty, layout_of
from consistency.base.values.names import Name, find, name_of, require_allowed
from consistency.base.values.trust import is_framework

_set = object.__setattr__


class ModelForm:
    """Stores and rebuilds one model class. Made once, since a chat holds hundreds of instances."""

    def __init__(self, cls: type[BaseModel]) -> None:
        layout = layout_of(cls)
        assert layout is not None
        self.cls = cls
        self.layout = layout
        self.allows_extras = cls.model_config.get("extra") == "allow"
        self.is_root = cls.__pydantic_root_model__
        self.declares_private = bool(cls.__private_attributes__)
        # LangChain's own fields are left out while empty. That keeps messages small, and
        # readable after LangChain drops such a field.
        self.empty = _empty_framework_defaults(cls)
        self.order = [(name, self.empty.get(name)) for name in layout.defaults]
        self.blank = dict.fromkeys(layout.defaults)
        self.required = layout.defaults.keys() - self.empty.keys()
        self.containers = [(n, kind) for n, kind in self.empty.items() if kind in (list, dict)]

    @functools.cached_property
    def name(self) -> Name:
        return name_of(self.cls)

    def parts(self, model: BaseModel) -> list[Any]:
        state, extras = model.__dict__, model.__pydantic_extra__
        fields = {}
        try:
            for name, empty in self.order:
                item = state[name]
                if type(item) is not empty or item or extras:
                    fields[name] = item
        except KeyError:
            raise self.layout.unset(name) from None
        parts = [self.name, fields, sorted(model.__pydantic_fields_set__)]
        private = model.__pydantic_private__
        if extras or private or len(state) > len(self.order) or self.layout.slots:
            if extras and not self.allows_extras:
                raise UnstorableValue(
                    f"a {label(self.cls)} with extra fields that its class does not allow",
                    'Set extra="allow" in its model_config.',
                )
            rest = [extras or {}, self._own_private(private or {}), self.layout.attributes(model)]
            if any(rest):
                parts += rest
        return parts

    def _own_private(self, private: dict[str, Any]) -> dict[str, Any]:
        """Leave out a class that is its attribute's default: it is unstorable, and not needed."""
        declared: dict[str, Any] = self.cls.__private_attributes__
        return {
            name: item
            for name, item in private.items()
            if not (name in declared and item is declared[name].default and isinstance(item, type))
        }

    def build(
        self,
        stored: dict[str, Any],
        given: list[str],
        extras: dict[str, Any] | None = None,
        private: dict[str, Any] | None = None,
        attributes: dict[str, Any] | None = None,
    ) -> BaseModel:
        fields = self.blank | stored
        if extras or len(fields) != len(self.blank) or not stored.keys() >= self.required:
            fields, extras = self._refit(stored, extras or {})
            given = [name for name in given if name in fields or name in extras]
        else:
            for name, kind in self.containers:
                if name not in stored:
                    fields[name] = kind()
        model = object.__new__(self.cls)
        _set(model, "__dict__", fields)
        _set(model, "__pydantic_fields_set__", set(given))
        # On a RootModel these two are class attributes, and setting them would add fields.
        if not self.is_root:
            _set(model, "__pydantic_extra__", (extras or {}) if self.allows_extras else None)
            _set(model, "__pydantic_private__", None)
        if private or self.declares_private:
            _set(model, "__pydantic_private__", self._fit_private(private or {}, fields))
        if attributes:
            for name, item in attributes.items():
                _set(model, name, item)
        return model

    def _refit(
        self, stored: dict[str, Any], extras: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Move values between fields and extras where the class changed and nothing is lost."""
        for name in [name for name in extras if name in self.blank and name not in stored]:
            stored[name] = extras.pop(name)
        if self.allows_extras and self.layout.is_framework:
            for name in [name for name in stored if name not in self.blank]:
                if not is_empty(stored[name]):
                    extras[name] = stored.pop(name)
        if extras and not self.allows_extras:
            raise self.layout.unknown(next(iter(extras)))
        return self.layout.fit(stored), extras

    def _fit_private(self, stored: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
        declared = self.cls.__private_attributes__
        for name, item in stored.items():
            if name not in declared and not (self.layout.is_framework and is_empty(item)):
                raise self.layout.unknown(name)
        private = {name: item for name, item in stored.items() if name in declared}
        for name, attribute in declared.items():
            if name in private:
                continue
            default = attribute.get_default(
                call_default_factory=True, validated_data=fields | private
            )
            if default is not PydanticUndefined:
                private[name] = default
        return private


def _empty_framework_defaults(cls: type[BaseModel]) -> dict[str, type]:
    """Fields from LangChain that default to None, [] or {}, with the type of that default."""
    inherited = {
        name
        for base in cls.__mro__
        if is_framework(base) and issubclass(base, BaseModel)
        for name in base.model_fields
    }
    empty: dict[str, type] = {}
    for name, field in cls.model_fields.items():
        if name not in inherited:
            continue
        if field.default_factory in (list, dict):
            empty[name] = list if field.default_factory is list else dict
        elif type(field.default) in (list, dict, type(None)) and not field.default:
            empty[name] = type(field.default)
    return empty


@functools.cache
def model_form(cls: type[BaseModel]) -> ModelForm:
    require_allowed(cls)
    if not issubclass(cls, BaseModel):
        raise changed_kind(cls, "a pydantic model")
    return ModelForm(cls)


def build_model(name: Name, *parts: Any) -> BaseModel:
    return model_form(find(name)).build(*parts)
