"""Requests for JSON and for tool calls. The texts and the schemas are model-written."""

from itertools import product
from typing import Any

from app.workloads import Prompt

_PEOPLE = (
    "Maria Okafor",
    "Jonas Lindqvist",
    "Priya Raman",
    "Tom Becker",
    "Aiko Tanaka",
    "Omar Haddad",
)
_TEXT, _NUMBER, _FLAG = ({"type": kind} for kind in ("string", "integer", "boolean"))
_TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "book_flight": (
        "{} wants two economy seats from Lisbon to Oslo on 4 May, with one checked bag.",
        {
            "passenger_name": _TEXT,
            "departure_city": _TEXT,
            "arrival_city": _TEXT,
            "number_of_seats": _NUMBER,
            "cabin_class": {"enum": ["economy", "premium_economy", "business"]},
            "checked_bags": _NUMBER,
        },
    ),
    "open_ticket": (
        "{} cannot log in to the billing portal since this morning, and says that it is urgent.",
        {
            "customer_name": _TEXT,
            "affected_product": _TEXT,
            "short_summary": _TEXT,
            "priority_level": {"enum": ["low", "normal", "urgent"]},
            "needs_callback": _FLAG,
        },
    ),
    "place_order": (
        "{} orders three desk lamps at 25 euros each, to be sent to Vienna by express.",
        {
            "buyer_name": _TEXT,
            "item_description": _TEXT,
            "quantity": _NUMBER,
            "unit_price_euros": _NUMBER,
            "shipping_city": _TEXT,
            "express_delivery": _FLAG,
        },
    ),
}


def structured_prompts() -> list[Prompt]:
    """Each text is asked for as a JSON schema and as a named tool, in turn."""
    prompts = []
    for person, (name, (text, properties)) in product(_PEOPLE, _TASKS.items()):
        schema = {
            "type": "object",
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        }
        messages = [{"role": "user", "content": f"Give this as JSON. {text.format(person)}"}]
        as_json = {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}
        as_tool = {
            "tools": [
                {
                    "type": "function",
                    "function": {"name": name, "parameters": schema, "strict": True},
                }
            ],
            "tool_choice": {"type": "function", "function": {"name": name}},
        }
        for extra in ({"response_format": as_json}, as_tool):
            prompts.append(Prompt(messages, name, extra=extra))
    return prompts
