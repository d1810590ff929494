"""A handler's signature: the skill's schemas, the arguments for a hop, and the output to send.

Whatever the signature says is honoured, or refused when the skill is declared. A schema that the
author gives is published as it is, and the hints still apply to the call.
"""

import re
from collections import abc
from collections.abc import Callable
from dataclasses import replace
from inspect import Parameter
from typing import Annotated, Any, Never, NoReturn, Union, get_args, get_origin

from msgspec import UNSET

from agent_reach.agent.function import Function
from agent_reach.agent.hop import Hop
from agent_reach.agent.outcomes import Handoff
from agent_reach.protocol.hints.compiler import Compiler
from agent_reach.protocol.hints.introspection import (
    Field,
    classes_of,
    is_pydantic,
    is_union,
    parts_of,
    record_of,
    unwrap,
)
from agent_reach.protocol.hints.objects import Object, Property
from agent_reach.protocol.hints.shapes import NoJsonForm, Shape
from agent_reach.protocol.hops import ATTACHED
from agent_reach.protocol.manifest import HANDS_OFF, JsonSchema

_STREAMS = {
    *(abc.Iterable, abc.Iterator, abc.Generator),
    *(abc.AsyncIterable, abc.AsyncIterator, abc.AsyncGenerator),
}


class _Unknown:
    """Stands for a class that only type checkers know. It has no JSON form."""


def signature_of(
    declared: Callable[..., Any], input_schema: JsonSchema | None, output_schema: JsonSchema | None
) -> tuple["Input", "Output"]:
    function = Function(declared)
    try:
        return Input(function, input_schema), Output(function, output_schema)
    except (NameError, TypeError, RecursionError) as error:
        cause = "a type alias refers to itself" if type(error) is RecursionError else error
        raise TypeError(f"{function.name} cannot be a skill: {cause}") from None


class Input:
    def __init__(self, function: Function, given: JsonSchema | None) -> None:
        self._function, self._given, self._compiler = function, given, Compiler()
        self._named = given.get("properties", {}) if isinstance(given, dict) else {}
        self._hop_names: list[str] = []
        self._payload = Object("Payload")
        self._whole: Property | None = None

        fields, rest = self._sort_parameters()
        self._payload.properties += filter(None, map(self._property, fields))
        if function.validates_itself:
            self._refuse_second_reading(fields)
        if self._takes_whole(fields, rest):
            [self._whole] = self._payload.properties
            if self._whole.input_keys != [self._whole.name]:
                raise TypeError(f"{self._whole.name} gets the whole payload, so it has no alias")
        elif rest:
            self._add_rest(rest)
        shape = self._whole.shape if self._whole else self._payload
        self.schema = shape.document() if given is None else given

    def arguments(self, hop: Hop) -> dict[str, Any]:
        """Raises msgspec.ValidationError if the payload does not fit."""
        arguments: dict[str, Any] = dict.fromkeys(self._hop_names, hop)
        if self._whole:
            arguments[self._whole.name] = self._whole.shape.read(hop.payload)
        elif self._payload.properties or self._payload.rest:
            arguments |= self._payload.read(hop.payload)
        return arguments

    def _sort_parameters(self) -> tuple[list[Field], Field | None]:
        """The ordinary parameters, and the one with `**`."""
        fields, rest = [], None
        parameters = self._function.signature.parameters.values()
        takes_rest = any(each.kind is each.VAR_KEYWORD for each in parameters)
        for parameter in parameters:
            name, hint = parameter.name, self._hint(parameter)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise TypeError(f"{name} can only be given by position, and a payload has names")
            if parameter.kind is parameter.VAR_POSITIONAL:
                if not (takes_rest and hint in (Any, object)):  # that pair is a decorator's
                    raise TypeError(f"*{name} would always be empty; take `{name}: list[…]`")
            elif parameter.kind is parameter.VAR_KEYWORD:
                rest = Field(name, hint)
            elif Hop in classes_of(hint):
                self._hop_names.append(name)
            elif name in self._function.bound_keywords:  # often to a secret
                hint = Field.declared(name, hint, self._function.own_default(name)).hint
                fields.append(Field(name, hint, False, parameter.default, hides_default=True))
            else:
                fields.append(Field.declared(name, hint, parameter.default))
        return fields, rest

    def _hint(self, parameter: Parameter) -> Any:
        if parameter.annotation is parameter.empty and parameter.name == "hop":
            return Hop
        try:
            return self._function.resolve(parameter.annotation)
        except NameError as error:
            # Under TYPE_CHECKING it may have been imported by another name, or with its package.
            if parameter.name == "hop" or re.search(r"\.Hop\b", str(parameter.annotation)):
                return Hop
            if self._given is not None:
                return Any
            if parameter.name in self._function.bound_keywords:
                return _Unknown
            raise _unresolved(parameter.name, error, "input_schema") from None

    def _property(self, field: Field) -> Property | None:
        """None for a parameter that is not the caller's to fill, such as a connection."""
        try:
            return self._compiler.property(replace(field, hint=self._described(field)))
        except NoJsonForm:
            is_unasked = self._given is not None and field.name not in self._named
            if field.name in self._function.bound_keywords or (is_unasked and not field.required):
                return None
            raise

    def _refuse_second_reading(self, fields: list[Field]) -> None:
        """`validate_call` would look for an alias, or convert what has been converted."""
        aliased = {each.name for each in self._payload.properties if each.is_aliased}
        for field in fields:
            items = [item for _, metadata in parts_of(field.hint) for item in metadata]
            if field.name in aliased or any(map(_converts, items)):
                raise TypeError(
                    f"{field.name} has an alias or a validator, which @validate_call would apply "
                    "a second time; remove the decorator, since a skill's calls are checked anyway"
                )

    def _takes_whole(self, fields: list[Field], rest: Field | None) -> bool:
        names = [each.name for each in self._payload.properties]
        if self._given is None:
            return names == ["payload"]
        return len(fields) == len(names) == 1 and not (rest and names[0] in self._named)

    def _add_rest(self, rest: Field) -> None:
        if getattr(get_origin(rest.hint), "_name", None) != "Unpack":
            self._payload.rest = self._compiler.shape(self._described(rest))
            self._payload.reserved = self._function.taken_names
        elif record := record_of(get_args(rest.hint)[0]):
            self._payload.properties += filter(None, map(self._property, record.fields))
        else:
            raise TypeError(f"**{rest.name} can only unpack a TypedDict")

    def _described(self, field: Field) -> Any:
        text = self._function.descriptions.get(field.name)
        return Annotated[field.hint, text] if text else field.hint


class Output:
    def __init__(self, function: Function, given: JsonSchema | None) -> None:
        self._shape: Shape | None = None
        try:
            returned = function.resolve(function.signature.return_annotation)
        except NameError as error:
            if given is None and not function.is_generator:
                raise _unresolved("return", error, "output_schema") from None
            returned = Any
        hint = _without_handoffs(returned)
        if _is_stream(function, hint, given):
            raise TypeError("it is a generator; send the pieces with hop.stream(text), and return")
        try:
            shape = Compiler().shape(hint)
            self.schema = _output_schema(shape, returned) if given is None else given
            self._shape = Compiler(for_writing=True).shape(hint)
        except (NameError, NoJsonForm) as error:
            if given is None:
                raise TypeError(f"return: {error}; or give output_schema=") from None
            self.schema = given
        except TypeError as error:
            raise TypeError(f"return: {error}") from None

    def write(self, value: Any) -> Any:
        """Raises msgspec.ValidationError if it breaks a rule of the hint."""
        if self._shape is None or value is UNSET:
            return value
        written = self._shape.write(value)
        if isinstance(value, dict) and ATTACHED in value and isinstance(written, dict):
            return {**written, ATTACHED: written.get(ATTACHED, value[ATTACHED])}
        return written


def _converts(item: Any) -> bool:
    name = type(item).__name__
    return is_pydantic(item) and (name.endswith(("Validator", "Json")) or hasattr(item, "encoder"))


def _is_stream(function: Function, hint: Any, given: JsonSchema | None) -> bool:
    """A decorator may collect what is yielded. Then the hint, or the author's schema, says so."""
    classes = set(classes_of(hint))
    seems_one = bool(classes & _STREAMS) or (function.wraps_generator and object in classes)
    return function.is_generator or (seems_one and given is None)


def _output_schema(shape: Shape, returned: Any) -> JsonSchema:
    schema = shape.document("serialization")
    return schema | {HANDS_OFF: True} if schema and Handoff in classes_of(returned) else schema


def _without_handoffs(hint: Any) -> Any:
    """The hint of the output: `A | Handoff[B]` gives `A | B`."""
    bare, metadata = unwrap(hint)
    if get_origin(bare) is Handoff:
        bare = _without_handoffs(get_args(bare)[0])
    elif is_union(bare):
        bare = Union[*map(_without_handoffs, get_args(bare))]
    elif bare in (Handoff, Never, NoReturn):
        bare = Any
    return Annotated[bare, *metadata] if metadata else bare


def _unresolved(name: str, error: NameError, argument: str) -> TypeError:
    return TypeError(
        f"{name}: {error}; import or define it at the top of the module, or give {argument}="
    )
