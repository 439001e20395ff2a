import pytest

from weir_formats.declared import Function
from weir_formats.parser_config import ParserConfig
from weir_formats.recovery import has_name
from weir_protocol.options import Options, Tool


@pytest.mark.parametrize(
    ("dialect", "call", "named"),
    [
        ("hermes", '{"arguments": {}, "name" : "ring"}', True),
        ("hermes", '{"arguments": {"name": "ring"}}', False),
        ("hermes", '{"name": ""}', False),
        ("hermes", '{"name": 3}', False),
        ("hermes", "{name, arguments}", False),
        ("glm47", "ring", True),
        ("glm47", "ring\n<arg_key>n</arg_key><arg_value>1</arg_value>", True),
        ("glm47", " your call here ", False),
        ("glm47", "ring twice", True),
        ("qwen3_xml", "<function=></function>", False),
        ("minimax", '<invoke name="ring"></invoke>', True),
    ],
)
def test_only_a_call_that_names_a_tool_counts_as_one(dialect, call, named):
    tools = Options(tools=(Tool(function=Function("ring twice")),)).declared_tools()
    assert has_name(call.encode(), ParserConfig(dialect), tools) is named
