"""One conversation with tools, in each of the three APIs."""

import json

SYSTEM = "You run a harbour. Be brief."
QUESTION = "When is high tide? " * 20
PORT = {"type": "object", "properties": {"port": {"enum": ["Dover", "Hull"]}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "Gives the time of high tide."}
ARGUMENTS = {"port": "Dover"}


def in_each_api(results, system=SYSTEM, thought="Look it up."):
    """Returns the body of a request in each API, after one call for each of `results`."""
    chat = [{"role": "system", "content": system}, {"role": "user", "content": QUESTION}]
    items, messages = chat[1:], chat[1:]
    for number, result in enumerate(results):
        id, called = f"call{number:05}", {"name": "tide", "arguments": json.dumps(ARGUMENTS)}
        call = {"id": id, "type": "function", "function": called}
        said = {"role": "assistant", "content": "One moment."}
        chat += [
            said | {"reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id, "content": result},
        ]
        reasoning = [{"type": "reasoning_text", "text": thought}]
        items += [
            {"type": "reasoning", "id": "rs_1", "summary": [], "content": reasoning},
            said,
            {"type": "function_call", "call_id": id, **called},
            {"type": "function_call_output", "call_id": id, "output": result},
        ]
        blocks = [
            {"type": "thinking", "thinking": thought, "signature": "a"},
            {"type": "text", "text": said["content"]},
            {"type": "tool_use", "id": id, "name": "tide", "input": ARGUMENTS},
        ]
        answer = {"type": "tool_result", "tool_use_id": id, "content": result}
        messages += [
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [answer]},
        ]
    function = TIDE | {"parameters": PORT}
    return {
        "chat": {"messages": chat, "tools": [{"type": "function", "function": function}]},
        "responses": {
            "instructions": system,
            "input": items,
            "tools": [{"type": "function"} | function],
        },
        "anthropic": {
            "system": system,
            "messages": messages,
            "tools": [TIDE | {"input_schema": PORT}],
        },
    }
