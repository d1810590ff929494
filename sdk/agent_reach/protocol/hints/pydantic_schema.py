"""pydantic's JSON Schema, changed where routers would refuse by it what pydantic accepts."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit

from agent_reach.protocol.hints.constraints import Constraint, add_sentence
from agent_reach.protocol.hints.definitions import Schema, require
from agent_reach.protocol.hints.patterns import text_of

# Holds a sentence until the field's own description, which would replace it, is in place.
_SENTENCE = "x-agent-reach-sentence"


class SchemaGenerator(GenerateJsonSchema):
    def generate(self, schema: Any, mode: Any = "validation") -> Schema:
        generated = super().generate(schema, mode)
        _place_sentences(generated)
        return generated

    def generate_inner(self, schema: Any) -> Schema:
        try:
            return super().generate_inner(schema)
        except PydanticOmit:
            if self.mode == "serialization" and schema.get("type") == "none":
                return {"type": "null"}  # `SkipJsonSchema[None]` is still sent
            raise

    def str_schema(self, schema: Any) -> Schema:
        generated = super().str_schema(schema)
        if generated.pop("pattern", None) is not None:
            Constraint("pattern", text_of(schema["pattern"])).publish(generated)
            if "description" in generated:
                generated[_SENTENCE] = generated.pop("description")
        return generated

    def model_fields_schema(self, schema: Any) -> Schema:
        return self._with_every_key(super().model_fields_schema(schema), schema["fields"])

    def typed_dict_schema(self, schema: Any) -> Schema:
        return self._with_every_key(super().typed_dict_schema(schema), schema["fields"])

    def dataclass_args_schema(self, schema: Any) -> Schema:
        fields = {each["name"]: each for each in schema["fields"]}
        return self._with_every_key(super().dataclass_args_schema(schema), fields)

    def _with_every_key(self, schema: Schema, fields: dict[str, Any]) -> Schema:
        """pydantic shows one key for a field, though it may read several."""
        if self.mode != "validation":
            return schema
        properties = schema["properties"]
        for name, field in fields.items():
            keys = self._keys(name, field.get("validation_alias", name))
            if len(keys) > 1 and keys[0] in properties:
                for key in keys[1:]:
                    properties.setdefault(key, properties[keys[0]])
                if keys[0] in schema.get("required", ()):
                    schema["required"].remove(keys[0])
                    require(schema, keys)
        return schema

    def _keys(self, name: str, alias: Any) -> list[str]:
        paths = [[alias]] if isinstance(alias, str) else alias
        keys = [path[0] for path in paths if isinstance(path, list) and len(path) == 1]
        settings = "populate_by_name", "validate_by_name"
        by_name = any(getattr(self._config, each, False) for each in settings)
        return [*keys, name] if by_name and name not in keys else keys


def _place_sentences(node: Any) -> None:
    if isinstance(node, dict):
        if _SENTENCE in node:
            add_sentence(node, node.pop(_SENTENCE))
        node = list(node.values())
    if isinstance(node, list):
        for each in node:
            _place_sentences(each)
