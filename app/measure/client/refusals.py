"""What to do about a request that the server refused."""

import re

# The patterns match vLLM's and Draftgate's messages. The first that matches gives the hint.
_HINTS = (
    (
        r"tool.call.parser|enable.auto.tool.choice",
        "Its record has tools, so serve with --enable-auto-tool-choice and --tool-call-parser",
    ),
    (
        r"context length|max_model_len|maximum model length|too long",
        "Lower --max-tokens, or raise the server's --max-model-len",
    ),
    (r"chat template", "Serve with --chat-template, or use --endpoint completions"),
    (r"^HTTP 413", "Raise the server's --max-body-bytes"),
    (r"^HTTP (429|503)", "Lower the load, or see the server's log"),
    (r"^HTTP 404.*model", "Check --model"),
    (r"^HTTP (400|422)", "Serve a model that takes this request, or take it out of the workload"),
)


def with_hint(refusal: str) -> str:
    hint = next((hint for cause, hint in _HINTS if re.search(cause, refusal)), None)
    return f"{refusal}. {hint}" if hint else refusal
