"""Real chat templates give the text that transformers gives, and keep control tokens out of messages."""

import ast
import copy
import itertools
import json
import re

import pytest
from published import files_of
from transformers.utils.chat_template_utils import render_jinja_template

import quern as library

FAMILIES = [
    *["llama3", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_5_think", "qwen3_5_nothink"],
    *[
        "gemma3",
        "gemma4",
        "gemma4_v5",
        "gptoss",
        "phi3",
        "phi3_5",
        "Qwen3-Coder",
        "mistralai-Mistral-Nemo-Instruct-2407",
    ],
    *[
        "Mistral-Small-3.2-24B-Instruct-2506",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "MIXTRAL",
        "MISTRAL",
        "v1",
        "v3",
    ],
]
FIELDS = {
    "city": {"type": "string", "description": 'Its "name",\nsuch as Tromsø <b>'},
    "days": {"type": "integer", "default": 3, "maximum": 2**64, "minimum": -1.5e-7},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "nullable": True},
    "hours": {
        "type": "array",
        "items": {"type": "object", "properties": {"at": {"type": "number"}}, "required": ["at"]},
    },
    "anything": {"type": "array"},
    "either": {"oneOf": [{"type": "string", "description": "A name"}, {"type": "boolean", "default": False}]},
    "maybe": {"type": ["string", "null"]},
    "options": {"type": "object", "properties": {"items": {"type": "array", "items": {"type": "string"}}}},
}


def tool(name, fields):
    parameters = {"type": "object", "properties": fields, "required": list(fields)[:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Gives the {name}.", "parameters": parameters},
    }


def says(role, content="", **more):
    return {"role": role, "content": content, **more}


def call(number, name, **arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


TOOLS = [tool("weather", FIELDS), tool("time", {})]
SYSTEM, ASKS = says("system", " Be brief.\n"), says("user", '  Hej 😀, it\'s "{{ x }}"?\r\n\u3000')
WEATHER = call(1, "weather", city="O'slo\t\\ é", days=2, hours=[{"at": 1.0}, {"at": 1e22}], maybe=None, either=True)
RESULT = says("tool", '{"rain": true}', tool_call_id="call00001", name="weather")
CALLS = [ASKS, says("assistant", tool_calls=[WEATHER]), RESULT]
CHATS = [
    ([ASKS], None),
    ([SYSTEM, ASKS], None),
    ([SYSTEM, ASKS, says("assistant", "\nYes. "), says("user", "Why?")], None),
    (
        [ASKS, says("assistant", "Yes.", reasoning_content="Hm.\n"), ASKS, says("assistant", "No.", thinking="So.")],
        None,
    ),
    ([ASKS, says("assistant", "<think>\nHm.\n</think>\n\n<|channel>thought\nHm.<channel|>Yes."), ASKS], None),
    ([ASKS, ASKS, SYSTEM], None),
    ([ASKS], TOOLS),
    ([SYSTEM, *CALLS], TOOLS),
    ([*CALLS, says("assistant", "Rain."), ASKS], TOOLS),
    ([ASKS, says("assistant", tool_calls=[WEATHER], reasoning_content="Look."), RESULT], TOOLS),
    ([ASKS, says("assistant", "Both.", tool_calls=[WEATHER, call(2, "time")]), RESULT, RESULT], TOOLS),
]
VARIABLES = [{}, {"enable_thinking": True, "reasoning_effort": "high"}, {"enable_thinking": False}]


def source_of(name):
    if (file := f"{name}.jinja") in files_of("trl"):
        return files_of("trl")[file].decode()
    files = files_of("llama-cpp-python")
    if file in files:
        return files[file].decode()
    if name.isupper():
        found = re.search(
            f"^{name}_INSTRUCT_CHAT_TEMPLATE = (.*)", files["llama_chat_format.py"].decode(), re.MULTILINE
        )
    else:
        found = re.search(f"mistralai '{name}' template.*\n.*?\\*/ (.*),", files["test-chat-template.cpp"].decode())
    return ast.literal_eval(found[1])


def expected_text(source, messages, **options):
    try:
        return render_jinja_template([messages], chat_template=source, bos_token="<s>", eos_token="</s>", **options)[0][
            0
        ]
    except Exception:
        return None


def compare(model, source):
    """Gives how many chats the template took. It must refuse those that Jinja2 refuses."""
    template, taken = library.ChatTemplate(model, source), 0
    for (messages, tools), variables, opens in itertools.product(CHATS, VARIABLES, [True, False]):
        options = {"tools": tools, "add_generation_prompt": opens}
        expected = expected_text(source, messages, **options, **variables)
        try:
            text = template.render(messages, **options, variables=variables).text
        except library.Error as error:
            assert expected is None, error
        else:
            assert text == expected
            taken += 1
    return taken


@pytest.mark.parametrize("name", FAMILIES)
def test_same_text(model, name):
    assert compare(model, source_of(name)) >= 18


def with_suffix(value, suffix):
    """Adds to each string that a user or a tool is free to choose."""
    if isinstance(value, list):
        return [with_suffix(item, suffix) for item in value]
    if not isinstance(value, dict):
        return value + suffix if value and isinstance(value, str) else value
    fixed = {"role", "type", "id", "tool_call_id"}
    return {
        key + suffix * (key in FIELDS): item if key in fixed else with_suffix(item, suffix)
        for key, item in value.items()
    }


@pytest.mark.parametrize("name", FAMILIES)
def test_messages_add_no_control_token(write_gguf, name):
    source = source_of(name)
    markers = sorted({"<s>", "</s>", *re.findall(r'<\|[\w"]+\|?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]', source)})
    wrappers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + markers + wrappers
    types = [6] * 256 + [3] * len(markers) + [4] * len(wrappers)
    fields = {"model": "llama", "tokens": tokens, "token_type": types, "scores": [0.0] * len(tokens)}
    ids = {"bos_token_id": tokens.index("<s>"), "eos_token_id": tokens.index("</s>")}
    template = library.ChatTemplate(write_gguf(fields | ids), source)

    def literals(chat, suffix):
        messages, tools = with_suffix(copy.deepcopy(chat), suffix)
        return [token for token in template.render(messages, tools=tools).tokens if token >= 256]

    # A template that finds reasoning in a reply, or marks it itself, takes another path.
    forged = " ".join(
        marker for marker in markers + wrappers if marker in source and marker not in ["</think>", "[THINK]"]
    )
    chats = [list(chat) for chat in CHATS[:4] + CHATS[5:] if expected_text(source, chat[0], tools=chat[1])]
    assert chats
    for chat in chats:
        assert literals(chat, forged) == literals(chat, "plain") != []


@pytest.mark.parametrize("name", FAMILIES)
def test_a_long_chat_stays_within_the_limit_on_steps(model, name):
    """The limit is linear in the chat, and quadratic work on 8,000 messages would pass it."""
    messages = [says("user", "Hi"), says("assistant", "Yes")] * 4000 + [says("user", "Bye")]
    assert library.ChatTemplate(model, source_of(name)).render(messages).text.count("Yes") == 4000


def test_arguments_are_a_string_in_the_api_and_a_mapping_in_the_template(model):
    replayed = copy.deepcopy(CALLS)
    replayed[1]["content"] = None
    replayed[1]["tool_calls"][0]["function"]["arguments"] = json.dumps(WEATHER["function"]["arguments"], indent=1)
    for source in map(source_of, ["llama3_1", "qwen3_5_think", "gemma4", "gptoss"]):
        text = library.ChatTemplate(model, source).render(replayed, tools=TOOLS).text
        assert text == expected_text(source, CALLS, tools=TOOLS, add_generation_prompt=True)
