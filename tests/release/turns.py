"""The requests behind the stored dump."""

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "gauge",
            "description": "Read a river's level.",
            "parameters": {"type": "object", "properties": {"river": {"type": "string"}}},
        },
    }
]
CALLS = {
    "hermes": '<tool_call>{"name": "gauge", "arguments": {"river": "Saône"}}</tool_call>',
    "qwen3_xml": (
        "<tool_call>\n<function=gauge>\n<parameter=river>\nSaône\n</parameter>\n</function>\n</tool_call>"
    ),
    "glm47": "<tool_call>gauge<arg_key>river</arg_key><arg_value>Saône</arg_value></tool_call>",
    "minimax": (
        '<minimax:tool_call><invoke name="gauge"><parameter name="river">Saône</parameter></invoke>'
        "</minimax:tool_call>"
    ),
    "dsml": (
        '<｜DSML｜tool_calls><｜DSML｜invoke name="gauge"><｜DSML｜parameter name="river" string="true">Saône'
        "</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜tool_calls>"
    ),
}
QUESTION = [{"role": "user", "content": "How high is the river?"}]


def says(text, end="eos", dialect="hermes", thinking=False, **options):
    return {
        "replay": {"text": text, "end": end, "dialect": dialect, "starts_in_thinking": thinking}
    } | options


def send_turns(client):
    # Not a whole character, so the sampler has to write it: a replay is text.
    lead_byte = client.tokenize("\U00010348").tokens[0]
    turns = {
        "reasoning": (QUESTION, says("<think>It rained.</think>Quite high.", reasoning_effort="low", seed=7)),
        "starts-in-thinking": (QUESTION, says("It rained.</think>Quite high.", thinking=True)),
        **{
            f"call-{dialect}": (QUESTION, says(f"Checking.{call}", dialect=dialect, tools=TOOLS))
            for dialect, call in CALLS.items()
        },
        "json": (QUESTION, says('{"metres": 2}', response_format={"type": "json_object"})),
        "raw-text": ("The river is", says(" <think> high.")),
        "two-choices": (QUESTION, says("Two metres.", n=2, temperature=0.5)),
        "stop-string": (QUESTION, says("Two metres. END Or three.", stop=["END"])),
        "length": (QUESTION, says("It is higher than it was at any time last year.", max_tokens=5)),
        "line-loop": (QUESTION, says("The river rises again\n" * 5)),
        "semantic-loop": (QUESTION, says("The river runs over the weir. " * 5)),
        "content-loop": (QUESTION, says("The river rises and the river falls again. " * 30)),
        "guards-off": (QUESTION, says("The river rises and the river falls again. " * 8, guards=False)),
        "made-up-result": (QUESTION, says("Checking.<tool_response>2 m", tools=TOOLS)),
        "not-utf8": ([1, 2, 3], {"logit_bias": {lead_byte: 100}, "max_tokens": 2, "temperature": 0}),
    }
    for name, (prompt, options) in turns.items():
        client.complete(prompt, options, request_id=name)
