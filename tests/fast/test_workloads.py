import pytest

from app.errors import UsageError
from app.lab.workloads import built_in, load_workload
from tests.support import as_saved, shared_data

PROMPTS = [[{"role": "user", "content": text}] for text in ("Caf\xe9?", "a\u2028b")]
FILES = {
    "w.jsonl": '{"prompt": "Caf\xe9?"}\n{"Question": "a\u2028b", "answer": "4"}\n',
    "w.JSON": '[\n"Caf\xe9?",\n{"messages": [{"Role": "user", "content": "a\u2028b"}]}\n]\n',
    "w.TXT": "Caf\xe9?\na\u2028b\n",
}


def test_four_workloads_ship_each_with_different_prompts():
    assert built_in() == ["chat", "code", "code-edit", "math"]
    for name in built_in():
        prompts = [prompt[0]["content"] for prompt in load_workload(name.upper())]
        assert len(set(prompts)) == len(prompts) >= 8


@pytest.mark.parametrize("way", as_saved(""))
@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_the_same_however_it_was_saved(write, name, way):
    assert load_workload(write(as_saved(FILES[name])[way], name)) == PROMPTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "holds no prompts"),
        ('{"prompt": "a"}\n\n{"prompt": "b', "line 3: this is not valid JSON"),
        ('{"text": "a"}', "line 1: there is no prompt"),
        ('["a", 7]', "item 2: there is no prompt"),
        ('{"messages": ["a"]}', 'line 1: "messages" is wrong'),
    ],
)
def test_a_wrong_file_gets_the_place_and_the_cause(write, text, message):
    with pytest.raises(UsageError, match=message):
        load_workload(write(text, "w.jsonl"))


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(UsageError, match="Did you mean 'math'"):
        load_workload("maths")


def test_gsm8k_and_humaneval_read_as_they_are():
    paths = shared_data("workloads").glob("*.jsonl")
    assert [len(load_workload(str(path))) for path in paths] == [64, 64]
