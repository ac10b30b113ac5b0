"""Check that a record has no part of its prompt outside the messages that were read from it."""

from .fields import Fields, first_key, object_of, words
from .losses import lost, require_kept, require_logged
from .messages import require_calls
from .prompt import Conversation
from .questions import CONTEXTS
from .records import BadRecord
from .settings import other_fields, with_groups
from .traces import TRACED

HISTORIES = words("history chat_history message_history conversation_history")
# Even in a data set, whose other columns may be anything, these are part of what is asked.
_OF_THE_PROMPT = (
    *(*HISTORIES, *CONTEXTS),
    *words("intermediate_steps agent_scratchpad previous_input_messages suffix preamble"),
)
# Each stands for text that only the first server has.
_REFERENCES = words("previous_response_id cached_content")


def require_whole(requests: list[Conversation], layers: list[Fields], route: str | None) -> None:
    """`layers[0]` has the fields of the request that were not read as its messages."""
    require_logged(requests)
    for layer in layers:
        for group in with_groups(layer):
            if key := first_key(group, _REFERENCES):
                raise lost(f'the text that "{key}" stands for')
    left = other_fields(layers[0])
    if route == "responses" and (key := first_key(left, ("conversation", "prompt"))):
        raise lost(f'the text that "{key}" stands for')
    require_kept({key: left[key] for key in _OF_THE_PROMPT if key in left}, requests, "")
    for outer in layers[1:] if route is None else ():
        # Around a request, an object such as `context` is the logger's own.
        given = (key for key in _OF_THE_PROMPT if key in outer and not object_of(outer[key]))
        require_kept({key: outer[key] for key in given}, requests, "")
    # A generation's input is what its framework gave the model, whatever the fields' names.
    depth = next((depth for depth, layer in enumerate(layers) if TRACED in layer), 0)
    for layer in layers[:depth]:
        require_kept(other_fields(layer), requests, "", only_prose=True)
    for messages in requests if route is None else ():
        require_calls(messages)
        if not any(message["content"] for message in messages):
            raise BadRecord("every message is empty. Log the requests with their content.")
