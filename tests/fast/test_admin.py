"""Who may use the admin route, and what it takes. tests/engine has it on a real engine."""

import pytest

from app.config import load_deployment
from app.config.keys import read_admin_key
from app.errors import UsageError
from tests.fast.test_app import Backend, connect

ROUTE = "/admin/speculation"
ADMIN = {"Authorization": "Bearer admin"}


class Speculation:
    pinned = "untouched"

    async def describe(self):
        return {"pinned": self.pinned}

    async def pin(self, tokens):
        self.pinned = tokens


class Drafter:
    chosen = "untouched"

    def describe(self):
        return {"chosen": self.chosen}

    async def set_by_operator(self, name):
        self.chosen = name


def connected(keys=(), admin_key="admin"):
    backend = Backend()
    backend.speculation, backend.swapper = Speculation(), Drafter()
    return connect(backend, keys, admin_key)


@pytest.mark.parametrize("keys", [(), ["client"]])
@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_only_the_admin_key_opens_the_admin_route(keys, method):
    client, body = connected(keys), {"num_speculative_tokens": 1}
    for key in ("", "client", "Admin"):
        for path in (ROUTE, f"{ROUTE}/", f"{ROUTE}%0A", "/admin/%73peculation"):
            response = client.request(method, path, json=body, headers={"x-api-key": key})
            assert response.status_code == 401
    assert client.get(ROUTE, headers=ADMIN).json() == {"pinned": "untouched"}
    assert client.request(method, ROUTE, json=body, headers=ADMIN).status_code == 200


def test_the_admin_key_opens_nothing_else_and_is_no_api_key():
    assert connected(["client"]).get("/v1/share/1", headers=ADMIN).status_code == 401
    with pytest.raises(UsageError, match="also an API key"):
        connected(["admin"])


def test_with_no_admin_key_there_is_no_route():
    assert connected(admin_key=None).get(ROUTE).status_code == 404
    assert read_admin_key({"DRAFTGATE_ADMIN_KEY": " "}) is None


def test_the_admin_key_variable_is_known_and_its_value_is_never_shown(caplog):
    load_deployment(["m"], {"DRAFTGATE_ADMIN_KEY": "secret"})
    assert caplog.text == ""
    with pytest.raises(UsageError, match="Use printable ASCII") as refused:
        read_admin_key({"DRAFTGATE_ADMIN_KEY": "secret-é"})
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize(("value", "pinned"), [("0", 0), ("5", 5), ('" Auto"', None)])
def test_k_can_be_set_with_a_plain_curl_while_the_queue_is_full(value, pinned):
    client = connected()
    client.queue.length = client.queue.limit
    headers = ADMIN | {"Content-Type": "application/x-www-form-urlencoded"}
    body = f'\ufeff{{"num_speculative_tokens": {value}}}\r\n'
    assert client.put(ROUTE, content=body, headers=headers).json() == {"pinned": pinned}


@pytest.mark.parametrize(
    "body",
    [
        *(f'{{"num_speculative_tokens": {v}}}' for v in (-1, 1.5, "true", "null", '"2x"', "[1]")),
        *('{"num_speculative_tokens": 1, "other": 1}', '{"k": 1}', "3", "", "{", b"\xff"),
    ],
)
def test_a_wrong_body_changes_nothing_and_says_what_to_send(body):
    client = connected()
    response = client.put(ROUTE, content=body, headers=ADMIN)
    assert response.status_code == 400
    assert '{"num_speculative_tokens": N}' in response.json()["error"]["message"]
    assert client.get(ROUTE, headers=ADMIN).json() == {"pinned": "untouched"}


def test_only_the_admin_key_and_a_clear_body_swap_the_drafter():
    client, route = connected(["client"]), "/admin/drafter"
    assert (
        client.put(route, json={"model": "x"}, headers={"x-api-key": "client"}).status_code == 401
    )
    for body in (
        {},
        [],
        {"model": " "},
        {"model": 1},
        {"undo": False},
        {"model": "x", "undo": True},
    ):
        response = client.put(route, json=body, headers=ADMIN)
        assert (response.status_code, "Send only" in response.text) == (400, True)
    assert client.get(route, headers=ADMIN).json() == {"chosen": "untouched"}
    assert client.put(route, content='{"model": "x"}', headers=ADMIN).json() == {"chosen": "x"}
    assert client.put(route, json={"undo": True}, headers=ADMIN).json() == {"chosen": None}
