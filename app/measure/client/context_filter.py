"""Leave out the prompts that a server has no room for, and say which."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from ...errors import UsageError
from ...workloads import Prompt
from .endpoint import Endpoint
from .spec import LoadSpec

_NAMED = 5
_NO_ANSWER = {"role": "assistant", "content": ""}


@dataclass(frozen=True)
class Fitted:
    prompts: list[Prompt]
    # The places of the prompts that were skipped.
    too_long: list[str]


async def fitting(
    endpoint: Endpoint,
    model: str,
    prompts: Sequence[Prompt],
    count: int,
    tokens: int | None,
    chat: bool,
) -> Fitted:
    """Keep the first `count` prompts that leave room for `tokens`, or for their own answer.

    A server with no /tokenize is sent them all, and its refusals count as failed requests.
    """
    fitted = Fitted([], [])
    load, url = LoadSpec(model, prompts, tokens, chat=chat), f"{endpoint.root}/tokenize"
    # For each conversation: its turns so far, and the tokens that their answers may take.
    earlier: dict[str | None, tuple[list[dict[str, Any]], int]] = {}
    async with endpoint.client() as client:
        for number, prompt in enumerate(prompts):
            if len(fitted.prompts) == count:
                break
            history, answered = earlier.get(prompt.conversation, ([], 0))
            body = load.body(number, history)
            room = body["max_tokens"] + answered * prompt.follows
            earlier[prompt.conversation] = [*body.get("messages", ()), _NO_ANSWER], room
            if isinstance(ids := body.get("prompt"), list):  # /tokenize takes only text.
                body, room = body | {"prompt": "", "add_special_tokens": False}, room + len(ids)
            if await _fits(client, url, body, room):
                fitted.prompts.append(prompt)
            else:
                fitted.too_long.append(prompt.where)
    if not fitted.prompts:
        answer = f"{tokens} tokens" if tokens else "its answer"
        raise UsageError(
            f"No prompt leaves room for {answer} in the server's context. "
            "Lower --max-tokens, or raise the server's --max-model-len."
        )
    return fitted


def describe_too_long(places: Sequence[str]) -> str:
    named = "; ".join([*places[:_NAMED], *["and more"] * (len(places) > _NAMED)])
    return f"Prompts too long for the context, left out and not cut: {len(places)} ({named})."


async def _fits(client: httpx.AsyncClient, url: str, body: dict[str, Any], tokens: int) -> bool:
    # /tokenize cannot count embeddings, and does not cut a prompt whose own request asks for that.
    if "prompt_embeds" in body or body.get("truncate_prompt_tokens"):
        return True
    try:
        response = await client.post(
            url, content=json.dumps(body), headers={"Content-Type": "application/json"}
        )
        answer = response.json()
        if response.is_error:
            # Draftgate refuses to tokenize a body or a prompt that is over its limits.
            return response.status_code != 413 and answer["error"]["param"] != "prompt"
        return bool(answer["count"] + tokens <= answer["max_model_len"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError):
        return True
