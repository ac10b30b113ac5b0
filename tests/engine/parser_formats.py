"""An answer with reasoning, text and two tool calls, as each family of models writes it."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars.)

import json
import re
from dataclasses import dataclass

from tests.support import ROOT

THOUGHT = "They ask about two things, so I need both tools."
TEXT = "Let me look that up, até já 🌦."
CALLS = [("get_weather", {"city": "Porto"}), ("get_time", {"city": "São Paulo"})]


@dataclass(frozen=True)
class Format:
    # The parsers' names, with None for no reasoning parser.
    reasoning: str | None
    tools: str
    answer: str
    # What the family's tokenizer has one token for, with spaces between.
    markers: str

    def __str__(self):
        return f"{self.reasoning}-{self.tools}"


def _calls(template, between=""):
    return between.join(
        template.format(name=name, json=json.dumps(given, ensure_ascii=False), n=n, **given)
        for n, (name, given) in enumerate(CALLS)
    )


def _deepseek(wrapper):
    calls = _calls(
        '<｜DSML｜invoke name="{name}">\n'
        '<｜DSML｜parameter name="city" string="true">{city}</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n"
    )
    return f"{THOUGHT}</think>{TEXT}\n\n<｜DSML｜{wrapper}>\n{calls}</｜DSML｜{wrapper}>"


_THINK = "<think> </think>"
_THINK_AND_CALL = f"{_THINK} <tool_call> </tool_call>"
_QWEN = f"<think>\n{THOUGHT}\n</think>\n\n{TEXT}\n"
_GLM = f"<think>{THOUGHT}</think>{TEXT}" + _calls(
    "<tool_call>{name}<arg_key>city</arg_key><arg_value>{city}</arg_value></tool_call>"
)
_GLM_MARKERS = f"{_THINK_AND_CALL} <arg_key> </arg_key> <arg_value> </arg_value>"
_MINIMAX = "]<]minimax[>["

FORMATS = [
    Format(
        "qwen3",
        "hermes",
        _QWEN
        + _calls('<tool_call>\n{{"name": "{name}", "arguments": {json}}}\n</tool_call>', "\n"),
        _THINK_AND_CALL,
    ),
    Format(
        "qwen3",
        "qwen3_xml",
        _QWEN
        + _calls(
            "<tool_call>\n<function={name}>\n<parameter=city>\n{city}\n</parameter>\n"
            "</function>\n</tool_call>",
            "\n",
        ),
        _THINK_AND_CALL,
    ),
    Format(
        "gemma4",
        "gemma4",
        f"<|channel>thought\n{THOUGHT}<channel|>{TEXT}"
        + _calls('<|tool_call>call:{name}{{city:<|"|>{city}<|"|>}}<tool_call|>'),
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
    ),
    Format(
        "kimi_k2",
        "kimi_k2",
        f"<think>{THOUGHT}</think>{TEXT}<|tool_calls_section_begin|>"
        + _calls(
            "<|tool_call_begin|>functions.{name}:{n}"
            "<|tool_call_argument_begin|>{json}<|tool_call_end|>"
        )
        + "<|tool_calls_section_end|>",
        f"{_THINK} <|tool_calls_section_begin|> <|tool_calls_section_end|> "
        "<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
    ),
    Format(
        "minimax_m3",
        "minimax_m3",
        f"<mm:think>{THOUGHT}</mm:think>{TEXT}"
        + (
            "@<tool_call>\n"
            + _calls('@<invoke name="{name}">@<city>{city}@</city>@</invoke>\n')
            + "@</tool_call>"
        ).replace("@", _MINIMAX),
        f"<mm:think> </mm:think> <tool_call> </tool_call> {_MINIMAX}",
    ),
    Format("deepseek_v3", "deepseek_v32", _deepseek("function_calls"), f"{_THINK} ｜DSML｜"),
    Format("deepseek_v4", "deepseek_v4", _deepseek("tool_calls"), f"{_THINK} ｜DSML｜"),
    Format("glm45", "glm47", _GLM, _GLM_MARKERS),
    Format("glm47", "glm47", _GLM, _GLM_MARKERS),
    Format(
        "mistral",
        "mistral",
        f"[THINK]{THOUGHT}[/THINK]{TEXT}" + _calls("[TOOL_CALLS]{name}[ARGS]{json}"),
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
    ),
    # vLLM gives gpt-oss this reasoning parser by itself, and parses both as Harmony.
    Format(
        "openai_gptoss",
        "openai",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|>"
        f"<|start|>assistant<|channel|>commentary<|message|>{TEXT}<|end|>"
        + _calls(
            "<|start|>assistant<|channel|>commentary to=functions.{name} "
            "<|constrain|>json<|message|>{json}<|call|>"
        ),
        "<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|call|> <|return|>",
    ),
    Format(
        None,
        "llama3_json",
        _calls('{{"name": "{name}", "parameters": {json}}}', "; "),
        "<|python_tag|>",
    ),
]


def shipped_parsers():
    """Each `(option, name)` that a preset or a deployment file sets."""
    files = [*ROOT.glob("drafters/presets/*.yaml"), *ROOT.glob("deploy/**/*.yaml")]
    setting = re.compile(r"\b(reasoning|tool_call)_parser: *['\"]?(\w+)")
    return {found for file in files for found in setting.findall(file.read_text())}
