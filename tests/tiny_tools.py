"""A tiny model that reasons and calls tools, and requests that make its random tokens do so."""

import tiny

TEMPLATE = (
    "{% if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>"
    "{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' + (opening or '') }}{% endif %}"
)


def write_model(folder, **config):
    model = tiny.write(folder, **config)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    return model


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


PARAMETERS = {
    "weather": record(city={"type": "string", "minLength": 3, "maxLength": 8}, unit={"enum": ["C", "F"]}),
    "add": record(a={"type": "integer", "minimum": 0, "maximum": 99}, exact={"type": "boolean"}),
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": p}} for n, p in PARAMETERS.items()]

# The template's `opening` settles whether the answer starts with reasoning.
THINKING = {"chat_template_kwargs": {"opening": "<think>"}}
NO_THINKING = {"chat_template_kwargs": {"opening": "<think></think>"}}
