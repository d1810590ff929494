"""A handler's signature, tried with no cluster: its schemas judge as the routers' would."""

import inspect
from types import SimpleNamespace

import jsonschema
import msgspec

from agent_reach.agent.signature import signature_of
from agent_reach.protocol import codec
from agent_reach_hosting.schemas import Schema

REFUSED = "refused"


class Skill:
    def __init__(self, function, input_schema=None, output_schema=None):
        self._function = function
        self._input, self._output = signature_of(function, input_schema, output_schema)
        self.schema, self.output_schema = self._input.schema, self._output.schema
        for each in (self.schema, self.output_schema):
            jsonschema.Draft202012Validator.check_schema(each, format_checker=None)
        self.admits = Schema(self.schema).accepts
        self.admits_output = Schema(self.output_schema).accepts

    @property
    def fields(self):
        return self.schema["properties"]

    def call(self, payload):
        try:
            arguments = self._input.arguments(SimpleNamespace(payload=payload, task_id="t"))
        except msgspec.ValidationError as error:
            self.fault = str(error)
            return REFUSED
        return self._function(**arguments)

    def send(self, output):
        try:
            sent = msgspec.json.decode(codec.to_json(self._output.write(output)))
        except msgspec.ValidationError:
            return REFUSED
        return sent if self.admits_output(sent) else REFUSED


def relay(hint, default=inspect.Parameter.empty, returns=inspect.Parameter.empty):
    """A skill that returns its one parameter, `value`."""

    def function(value):
        return value

    if default is not inspect.Parameter.empty:
        function.__defaults__ = (default,)
    function.__annotations__ = {"value": hint, "return": returns}
    return Skill(function)
