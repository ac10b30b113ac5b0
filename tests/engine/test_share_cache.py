"""`--share-cache` shares the prefix cache and nothing else. test_lookup.py has a real engine."""

import asyncio
from types import SimpleNamespace

import pytest
from PIL import Image
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing.inputs import ProcessorInputs

from app import request_context
from app.engine.patches.teams import divide_caches
from app.request_context import within


def hash_image(uuid):
    items = MultiModalDataParser().parse_mm_data({"image": [Image.new("RGB", (8, 8))]})
    return ProcessorInputs([], items, {"image": [uuid]}).get_mm_hashes("m", "sha256")["image"][0]


@pytest.fixture
def names(monkeypatch):
    """Gives a function that says what a team's salt and image are called in the caches."""
    monkeypatch.setattr(ProcessorInputs, "get_mm_hashes", ProcessorInputs.get_mm_hashes)

    async def names(share_cache, team, salt, uuid):
        processor = SimpleNamespace(assign_request_id=lambda request: None)
        renderer = SimpleNamespace(_mm_executor=None, _process_multimodal=hash_image)
        divide_caches(SimpleNamespace(input_processor=processor, renderer=renderer), share_cache)
        request_context.current.set(request_context.RequestContext("id", key_name=team))
        processor.assign_request_id(request := SimpleNamespace(cache_salt=salt))
        return request.cache_salt, await renderer._process_multimodal_async(uuid)

    return lambda share_cache, team, salt=None, uuid=None: asyncio.run(
        names(share_cache, team, salt, uuid)
    )


def test_with_it_salts_and_content_are_shared_and_a_uuid_is_not(names):
    content = hash_image(None)
    assert names(True, "a") == names(True, "b") == (None, content)
    assert names(True, "a", "salt")[0] == "salt"
    assert names(True, "a", uuid="scan")[1] != names(True, "b", uuid="scan")[1]
    assert names(True, "b", uuid=content)[1] != content


def test_without_it_no_salt_or_uuid_reaches_another_team(names):
    salt, image = names(False, "a")
    assert salt == within("a", None)
    assert {salt, image}.isdisjoint(names(False, "b", salt, image))


def test_a_gateway_with_no_keys_names_them_as_vllm_does(names):
    expected = ("salt", hash_image("scan"))
    assert names(False, None, "salt", "scan") == expected
