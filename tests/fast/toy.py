"""A server with a toy language model, and the faults that speculation has had in the field."""

import json
import math
import random
import zlib
from collections import Counter
from uuid import uuid4

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse

WORDS = [f" w{number}" for number in range(30)]
CONTEXT = 400


class Toy:
    """Each fault spares the first token, as prefill does."""

    def __init__(self, seed=0, **faults):
        self.seed, self.asked = seed, Counter()
        self.lost = ()  # Sampling options that are ignored.
        self.always_greedy = False
        self.swap = None  # A position, and the rank of the token that is taken there.
        self.drafts = self.logprobs = self.metrics = True
        self.refuses = None  # A field, and the status for a request that has it.
        self.ends_with = None
        self.calls = None  # The arguments of a tool call, with which it answers.
        self.key = None
        self.tokens = "auto"
        self.steps, self.bodies = 0, []
        # The sources that it drafts from beside the model.
        self.sources = ()
        self.trusts_predictions = False  # With one, it no longer samples.
        self.miscopies = False  # It errs where the prompt repeats itself.
        self.forgets_bad_words = False  # From the third token on.
        self.lookup_errors = 0
        self.drafted = {"model": 0, "lookup": 0, "prediction": 0}
        vars(self).update(faults)

    def complete(self, prompt, body):
        # Concurrent requests arrive in any order. One stream for all would give each run of a
        # test other samples, and so a chance of a false alarm.
        question = prompt, *(body.get(name) for name in ("temperature", "top_p", "top_k"))
        self.asked[question] += 1
        chance, rows = random.Random(f"{self.seed} {question} {self.asked[question]}"), []
        repeats = prompt.count("with a mouse") > 1
        source = "prediction" if "prediction" in body else "lookup" if repeats else "model"
        greedy = self.always_greedy or (self.trusts_predictions and source == "prediction")
        for position in range(body["max_tokens"]):
            turn = zlib.crc32(f"{prompt}{[row[0] for row in rows]}".encode()) % len(WORDS)
            words = WORDS[turn:] + WORDS[:turn]
            logits = [2, 1.875, *(0.5 - rank / 10 for rank in range(2, len(WORDS)))]
            options = {k: v for k, v in body.items() if not (position and k in self.lost)}
            rank = 0 if position and greedy else self.choose(logits, options, chance)
            if self.swap and self.swap[0] == position and not body["temperature"]:
                rank = self.swap[1]
            if "bad_words" in body and not (self.forgets_bad_words and position > 1):
                rank = 2  # As if the likelier words were the bad ones.
            if self.miscopies and repeats and position == 4 and not body["temperature"]:
                rank = 2
            total = math.log(sum(map(math.exp, logits)))
            top = [(word, logit - total) for word, logit in zip(words, logits, strict=True)]
            rows.append((*top[rank], top[:20]))
        self.steps += len(rows) - 1
        self.drafted[source if source in self.sources else "model"] += len(rows) - 1
        return rows

    def choose(self, logits, options, chance):
        if not (temperature := options.get("temperature", 1)) or options.get("min_p") == 1:
            return 0
        weights = [math.exp(logit / temperature) for logit in logits[: options.get("top_k")]]
        mass = options.get("top_p", 1) * sum(weights)
        kept = [weight for rank, weight in enumerate(weights) if sum(weights[:rank]) < mass]
        return chance.choices(range(len(kept)), kept)[0]

    def app(self):
        app = FastAPI()

        @app.get("/v1/models")
        async def models(request: Request):
            if request.headers.get("authorization") != self.key:
                return JSONResponse({"error": "Unauthorized"}, 401)
            return {"data": [{"id": "toy"}]}

        @app.post("/tokenize")
        async def tokenize(request: Request):
            tokens = list(map(ord, text_of(await request.json())))
            return {"count": len(tokens), "max_model_len": CONTEXT, "tokens": tokens}

        @app.get("/metrics")
        async def metrics():
            drafts = self.steps * self.drafts
            series = {
                "decode_steps": self.steps,
                "drafts": drafts,
                "verified_tokens": 2 * drafts,
                "accepted_tokens": drafts,
            }
            lines = [f"draftgate_{name}_total {value}\n" for name, value in series.items()]
            if self.sources:
                lines.append(f"draftgate_lookup_active {int(not self.lookup_errors)}\n")
                lines.append(f"draftgate_lookup_errors_total {self.lookup_errors}\n")
                lines += [
                    f'draftgate_source_{kind}_tokens_total{{source="{source}"}} {count * times}\n'
                    for kind, times in (("draft", 2), ("accepted", 1))
                    for source, count in self.drafted.items()
                ]
            return PlainTextResponse("".join(lines) * self.metrics)

        @app.api_route("/admin/speculation", methods=["GET", "PUT"])
        async def speculation(request: Request):
            if request.method == "PUT":
                self.tokens = (await request.json())["num_speculative_tokens"]
            return {"choices": [0, 1], "max_speculative_tokens": 6}

        @app.post("/v1/completions")
        @app.post("/v1/chat/completions")
        async def complete(request: Request):
            self.bodies.append(body := await request.json())
            if self.refuses and self.refuses[0] in body:
                return JSONResponse({"error": {"message": "no\x1b[2J"}}, self.refuses[1])
            rows = self.complete(text_of(body), body)
            text = "".join(row[0] for row in rows) + (self.ends_with or "")
            if body.get("stream"):
                return StreamingResponse(as_events(text, len(rows), chat="messages" in body))
            choice = {"message": {"content": text}} if "messages" in body else {"text": text}
            if self.calls and "tools" in body:
                call = {
                    "id": uuid4().hex,
                    "function": {"name": "f", "arguments": self.calls},
                }
                choice = {"message": {"content": None, "tool_calls": [call]}}
            if self.logprobs and body.get("logprobs"):
                choice["logprobs"] = as_logprobs(rows, chat="messages" in body)
            return PlainTextResponse(
                json.dumps({"choices": [choice | {"finish_reason": "length"}]})
            )

        return app


def text_of(body):
    return body["messages"][-1]["content"] if "messages" in body else body["prompt"]


def as_events(text, tokens, chat):
    choice = {"delta": {"content": text}} if chat else {"text": text}
    for event in (
        {"choices": [choice | {"finish_reason": "length"}]},
        {"usage": {"completion_tokens": tokens}},
    ):
        yield f"data: {json.dumps(event)}\n\n"


def as_logprobs(rows, chat):
    def entry(token, logprob):
        return {"token": token, "logprob": logprob}

    if chat:
        content = [entry(*row[:2]) | {"top_logprobs": [entry(*t) for t in row[2]]} for row in rows]
        return {"content": content}
    tokens, logprobs, tops = zip(*rows, strict=True)
    return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": list(map(dict, tops))}
