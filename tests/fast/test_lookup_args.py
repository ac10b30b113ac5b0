"""What the engine core is told of a request's prediction, and of whose answers it may draw on."""

from types import SimpleNamespace

import pytest

from app import request_context
from app.request_context import RequestContext
from app.speculation.lookup.messages import REQUEST_ARGS, RequestArgs
from app.speculation.lookup.request_args import with_request_args
from app.speculation.settings import LookupSettings
from tests.fast.test_app import Backend, connect

REQUEST, SHARED = (LookupSettings(shared, 2, [0, 1, 2, 15], False) for shared in (False, True))


def parameters(**extra_args):
    return SimpleNamespace(max_tokens=16, extra_args=extra_args or None)


def scope(ctx, prompt=None, adapter=None):
    return RequestArgs.of(with_request_args(parameters(), prompt or {}, adapter, ctx, SHARED)).scope


@pytest.mark.parametrize("lookup", [None, REQUEST])
def test_a_client_cannot_set_our_keys_and_keeps_its_own(lookup):
    given = parameters(**{REQUEST_ARGS: [[10**9], 1], "theirs": 5})
    assert with_request_args(given, {}, None, RequestContext("a"), lookup).extra_args == {
        "theirs": 5
    }


def test_a_prediction_is_sent_only_where_the_lookup_runs():
    given, ctx = parameters(), RequestContext("a", prediction=[1, 2])
    assert RequestArgs.of(with_request_args(given, {}, None, ctx, REQUEST)) == ([1, 2], 0, 0, False)
    assert with_request_args(given, {}, None, ctx, None) is given
    assert given.extra_args is None


def test_suffix_has_a_scope_even_where_the_lookup_shares_nothing():
    ctx = RequestContext("a")
    params = with_request_args(parameters(), {}, None, ctx, REQUEST, suffix=True)
    assert RequestArgs.of(params) == ([], scope(ctx), 0, False)


def test_a_clients_scope_is_replaced_by_its_own():
    given, ctx = parameters(**{REQUEST_ARGS: [[10**9], 1]}), RequestContext("a")
    assert RequestArgs.of(with_request_args(given, {}, None, ctx, SHARED)) == RequestArgs(
        [], scope(ctx)
    )


def test_keys_of_one_name_have_one_scope():
    keys = [("a", b"1"), ("a", b"2"), ("b", b"3")]
    old, new, other = (scope(RequestContext("id", key_name=n, key_digest=d)) for n, d in keys)
    assert old == new != other


def test_the_warm_up_has_no_scope():
    assert with_request_args(parameters(), {}, None, None, SHARED).extra_args is None


def test_a_salt_or_an_adapter_makes_another_scope():
    adapter = SimpleNamespace(lora_name="a", lora_int_id=1, lora_path="a")
    scopes = [
        scope(RequestContext("a")),
        scope(RequestContext("b"), {"cache_salt": "x"}),
        scope(RequestContext("c", cache_salt="\ud800")),
        scope(RequestContext("d"), adapter=adapter),
    ]
    assert len(set(scopes)) == 4
    assert all(1 <= one <= 2**62 for one in scopes)
    assert scope(RequestContext("e", cache_salt="x")) == scopes[1]


def test_the_scope_follows_the_key_that_was_accepted_and_the_bodys_salt():
    class Scoping(Backend):
        def attach(self, app):
            @app.post("/v1/messages")
            async def answer():
                return scope(request_context.current.get())

    client = connect(Scoping(), keys=["one", "two"])

    def asked(headers, **body):
        return client.post("/v1/messages", headers=headers, json=body).raise_for_status().json()

    one = asked({"x-api-key": "one"})
    assert asked({"authorization": "Bearer one", "x-api-key": "wrong"}) == one
    assert asked({"x-api-key": "two"}) != one
    assert asked({"x-api-key": "one"}, cache_salt="x") != one
