"""Small chat templates, each writing tool calls as one family of models does."""

from typing import NamedTuple

from toy_models import byte_fallback, byte_level


def template(call, before="", between="", after="", listing="", ending=""):
    return (
        "{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }}" + listing + "\n\n{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% if 'tool_calls' in m %}" + before + "{% for c in m.tool_calls %}"
        "{% set name = c.function.name %}{% set arguments = c.function.arguments | tojson %}"
        + call
        + "{% if not loop.last %}{{ '" + between + "' }}{% endif %}{% endfor %}" + after + "{% endif %}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]" + ending + "{% endif %}"
    )  # fmt: skip


def as_json(key):
    return '{"name": "{{ name }}", "' + key + '": {{ arguments }}}'


HERMES_CALL = f"<tool_call>\n{as_json('arguments')}\n</tool_call>"
NINE = "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
PLAIN = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + PLAIN
)
ACTION = ("<|action_start|>", "<|plugin|>", "<|action_end|>")


class Family(NamedTuple):
    format: str
    template: str
    call: str
    """As the model writes one, with NAME and ARGUMENTS."""
    vocabulary: object = byte_level
    special: tuple = ()
    added: tuple = ()


HERMES = '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'
INTERNLM2 = '<|action_start|><|plugin|>\n{"name": "NAME", "parameters": ARGUMENTS}<|action_end|>'
FAMILIES = {
    "hermes": Family("Hermes", template(HERMES_CALL, between="\n"), HERMES),
    "qwen3": Family(
        "Hermes",
        template(
            HERMES_CALL,
            between="\n",
            ending="{% if enable_thinking is false %}<think>\n\n</think>\n\n"
            "{% elif eager %}<think>\n{% endif %}",
        ),
        HERMES,
        added=("<tool_call>", "</tool_call>", "<think>", "</think>"),
    ),
    "llama-json": Family(
        "Llama 3 JSON",
        template(as_json("parameters")),
        '{"name": "NAME", "parameters": ARGUMENTS}',
        special=("<|python_tag|>",),
    ),
    "llama-function": Family(
        "Llama 3 function",
        template("<function={{ name }}>{{ arguments }}</function>"),
        "<function=NAME>ARGUMENTS</function>",
    ),
    "mistral-v3": Family(
        "Mistral list",
        template(NINE + as_json("arguments"), "[TOOL_CALLS] [", ", ", "]"),
        '[TOOL_CALLS] [{"name": "NAME", "arguments": ARGUMENTS}]',
        byte_fallback,
        special=("[TOOL_CALLS]",),
    ),
    "mistral-nemo": Family(
        "Mistral list",
        template(NINE + as_json("arguments"), "[TOOL_CALLS][", ", ", "]"),
        '[TOOL_CALLS][{"name": "NAME", "arguments": ARGUMENTS}]',
        special=("[TOOL_CALLS]",),
    ),
    "mistral-named": Family(
        "Mistral named",
        template("[TOOL_CALLS]{{ name }}[ARGS]{{ arguments }}"),
        "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
        special=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    ),
    "internlm2": Family(
        "InternLM2",
        template(f"<|action_start|><|plugin|>\n{as_json('parameters')}<|action_end|>"),
        INTERNLM2,
        byte_fallback,
        special=ACTION,
    ),
    "internlm2-plain": Family("InternLM2", PLAIN, INTERNLM2, byte_fallback, special=ACTION),
    "no-tools": Family("Hermes", PLAIN, HERMES),
    "no-system": Family("Hermes", ALTERNATING, HERMES, byte_fallback),
    "unknown": Family("Hermes", template("<tool_call>\n<function={{ name }}>\n<p>{{ arguments }}"), HERMES),
}
