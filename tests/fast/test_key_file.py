"""The key file, its reloading, and `draftgate keys`."""

import hashlib
import json
import logging
import os
import re
from base64 import b64encode, urlsafe_b64encode
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.cli.smoke import gateway_key
from app.errors import UsageError
from app.keys.file import BARE, Terms, parse_key_file, read_key_file
from app.keys.ring import KeyFileWatcher, KeyRing
from app.metrics.registry import Registry
from tests.support import ROOT, as_saved

BATCH = Terms("batch", max_sequences=2, tokens_per_minute=60000, priority=10)
KEYS = """\
# Team A
sk-One#1
  sk-two==\tname=search # Ask the search team.
sk-three name=batch max_sequences=2 tokens_per_minute=60000 priority=10
"""
MEANING = {"sk-One#1": BARE, "sk-two==": Terms("search"), "sk-three": BATCH}


def hashed(key):
    return f"sha256:{hashlib.sha256(key.encode()).hexdigest()}"


def terms_in(path):
    return {key.text: key.terms for key in read_key_file(path).keys.values()}


def ring_of(path, *fixed, **options):
    ring = KeyRing(fixed, **options)
    ring.load(read_key_file(str(path)))
    return ring


@pytest.mark.parametrize("way", as_saved(KEYS))
def test_a_key_file_reads_the_same_however_it_was_saved(write, way):
    path = write(as_saved(KEYS)[way])
    assert (terms_in(path), read_key_file(path).warnings) == (MEANING, [])


@pytest.mark.parametrize(
    "words",
    [
        "priority=+10 tokens_per_minute=60_000 max_sequences=2 name=batch",
        "Name=batch\tMAX-SEQUENCES=2\u00a0Tokens_Per_Minute=60000   priority=10",
        "name = 'batch' max_sequences =2 tokens_per_minute= \"60000\" priority=10",
    ],
)
def test_the_words_read_the_same_however_they_are_typed(write, words):
    assert terms_in(write(f"sk-three {words}")) == {"sk-three": BATCH}


def test_a_stored_file_with_names_and_hashes_opens_whole(caplog):
    ring = ring_of(ROOT / "tests/fast/stored/keys-2.txt")
    meaning = {"sk-one": BARE, "c2stdHdv+/8=": BARE, "sk-team-a=b": BARE, "0f" * 32: BARE}
    meaning |= {"k$ey:#!": Terms("search"), "sk-three": BATCH, "abcdefg": Terms("support")}
    meaning |= {"sk-four": Terms("paced", requests_per_minute=30)}
    assert {key: ring.find(key.encode()).terms for key in meaning} == meaning
    assert (len(ring.keys), caplog.text) == (len(meaning), "")


def test_a_stored_file_of_bare_lines_opens_once_the_malformed_ones_are_gone(write, caplog):
    path = ROOT / "tests/fast/stored/keys-1.txt"
    with pytest.raises(UsageError) as error:
        read_key_file(str(path))
    refused = [int(number) for number in re.findall(r", line (\d+):", str(error.value))]
    assert refused == [8, 9, 10, 11, 12, 15, 17]
    lines = enumerate(path.read_bytes().splitlines(keepends=True), 1)
    ring = ring_of(write(b"".join(line for number, line in lines if number not in refused)))
    keys = ["sk-one", "sk-two==", "sk-Three#3", "$2b$12$abc", "abcdefg", "unnamed", "sk-last"]
    assert [ring.find(key.encode()) for key in keys] == list(ring.keys.values())
    assert ring.find(hashed("abcdefg").encode()) is None
    assert "line 7: this key is also on line 2" in caplog.text


@given(st.binary(min_size=12, max_size=48), st.sampled_from(["", "sk-", "sk-proj_"]))
def test_a_key_from_any_usual_generator_is_one_key(data, prefix):
    keys = [data.hex(), *(encode(data).decode() for encode in (b64encode, urlsafe_b64encode))]
    for key in (prefix + key for key in keys if len(set(key)) > 1):
        assert [one.text for one in parse_key_file(Path("keys"), key).keys.values()] == [key]


@pytest.mark.parametrize("start", ["sk-three", hashed("sk-three")])
@pytest.mark.parametrize("words", [str(BATCH), str(BATCH).upper().replace("_", "-")])
@pytest.mark.parametrize("equals", ["=", " = "])
def test_a_line_that_is_wrapped_at_any_space_is_refused(start, words, equals):
    line = f"{start} {words.replace('=', equals)}"
    for space in re.finditer(" ", line):
        with pytest.raises(UsageError, match=r"line [12]: "):
            parse_key_file(Path("keys"), f"{line[: space.start()]}\n{line[space.end() :]}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no key"),
        ("# s3cret\n\n", "holds no key"),
        ("s3cret\u200b", "line 1: a key has only visible ASCII"),
        (b"a\ns3cret\xff", "line 2: this is not UTF-8"),
        ("a\n${KEY}\n", "line 2.*placeholder"),
        ("${KEY} name=a", "line 1.*placeholder"),
        ("a\ns3cret Team A\n", "line 2: word 1 after the key is unknown. A line has one key"),
        ("a name=a s3cret", "line 1: word 2 after the key is unknown"),
        ("export KEY=s3cret", "word 1 after the key is unknown"),
        ("KEY = s3cret", "word 1 after the key is unknown"),
        ("s3cret max_seqs=2", "Did you mean 'max_sequences'"),
        ("s3cret, s3cret2", "has a comma"),
        ("s3cret, name=a", "has a comma"),
        ("KEY=s3cret name=a", "the form VARIABLE=KEY"),
        ("'s3cret' name=a", "is in quotes"),
        (" name=a priority=1", "begins with a word"),
        *[
            (f"s3cret\n{word}", "line 2: this begins with a word")
            for word in ("name=search", "name=", "Max-Sequences=2", "max-seqences=2", "priority")
        ],
        ("a\nKEY=s3cret", "line 2: this has the form VARIABLE=KEY"),
        ("a,s3cret", "line 1: this has a comma"),
        (";s3cret", "line 1: this has a comma or a semicolon"),
        ('"s3cret"', "line 1: this is in quotes"),
        *[(f"{line}\ns3cret", "line 1: this is in brackets") for line in ("[keys]", "<your-key>")],
        *[(f"{line}\ns3cret", "line 1: this is a heading") for line in ("keys:", "---", "[")],
        *[
            (line, "line 1: this is a hash in a form")
            for line in (f"SHA-256:{'0f' * 32}", f"sha512:{'0f' * 64}", f"$2b$12${'s3cret' * 9}")
        ],
        ("sha256:s3cret", "line 1: a hash is sha256: and 64"),
        (f"{hashed('a')[:40]}\n{hashed('a')[40:]} name=a", "line 1: a hash is sha256: and 64"),
        (hashed(""), "the hash of an empty key"),
        ("s3cret name=", "name has no value"),
        ("s3cret name a", "name has no value"),
        ("s3cret name=a name=b", "name is given twice"),
        ("a name=s3cret,", "a name has up to 64"),
        ('a name=b"}s3cret', "a name has up to 64"),
        ("a name==s3cret()", "a name has up to 64"),
        (f"a name={'s3cret' * 11}", "a name has up to 64"),
        ("s3cret name=unnamed", "Use another name"),
        ("a name=s3cret\ns3cret", "line 1: the name is itself a key"),
        *[
            (f"s3cret tokens_per_minute={value}", "line 1: tokens_per_minute is a whole number")
            for value in ("0", "-1", "60,000", "60.000", "60k", "s3cret", "9" * 5000)
        ],
        *[(f"a\nb learn={v}", "line 2: learn is on or off") for v in ("of", "0", "s3cret")],
        ("s3cret lern=off", "Did you mean 'learn'"),
        ("s3cret\nlearn=off", "line 2: this begins with a word"),
        ("s3cret name=a learn=off\nb name=a", "line 2: line 1 has the same name and other"),
        ("s3cret learn=off\ns3cret", "line 2: this key is also on line 1"),
        ("s3cret priority=high", "priority is a whole number"),
        ("s3cret\ns3cret name=a", "line 2: this key is also on line 1"),
        (f"s3cret name=a\n{hashed('s3cret')} name=b", "line 2: this key is also on line 1"),
        ("s3cret name=a priority=1\nb name=a", "line 2: line 1 has the same name and other"),
        ("sha256:s3cret name=a", "64 hexadecimal digits"),
        (f"{hashed('')} name=a", "the hash of an empty key"),
        ("s3cret x\n" * 25, r"(?s)line 1: .*line 10: [^\n]*\n[^\n]* has 15 more such lines"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_wrong_file_is_refused_by_line_and_shows_no_key(write, text, message):
    with pytest.raises(UsageError, match=message) as error:
        read_key_file(path := write(text))
    assert "s3cret" not in str(error.value).replace(path, "")


def test_a_hash_admits_its_key_and_is_no_key_itself(write):
    ring = ring_of(write(f"{hashed('sk-one').upper()} name=équipe/a"))
    assert ring.find(b"sk-one").name == "équipe/a"
    assert ring.find(hashed("sk-one").upper().encode()) is None


@pytest.mark.parametrize("source", ["file", "flag"])
def test_a_hash_with_no_words_is_a_hash(write, source):
    ring = ring_of(write(hashed("sk-one"))) if source == "file" else KeyRing([hashed("sk-one")])
    assert (ring.find(b"sk-one").name, ring.find(hashed("sk-one").encode())) == ("unnamed", None)


def test_a_hash_of_the_admin_key_is_no_api_key():
    with pytest.raises(UsageError, match="The admin key is also an API key"):
        KeyRing(["sk-one"], admin_key=hashed("sk-one"))


def test_check_fails_on_a_wrapped_line(draftgate, write):
    outcome = draftgate("keys", "check", write("sk-one\nname=search\n"))
    assert (outcome.code, outcome.out, "line 2: " in outcome.err) == (2, "", True)


def test_a_key_that_a_flag_gives_too_has_the_files_limits_and_a_warning(write, caplog):
    assert ring_of(write(KEYS), "sk-three").find(b"sk-three").terms == BATCH
    assert "line 4: a flag or a variable also gives this key" in caplog.text


@pytest.mark.parametrize("has_priorities", [False, True])
def test_a_priority_that_can_have_no_effect_gets_a_warning(write, caplog, has_priorities):
    ring_of(write(KEYS), has_priorities=has_priorities)
    assert ("--scheduling-policy priority" in caplog.text) != has_priorities


def test_smoke_and_status_take_a_key_that_they_can_send_and_that_has_no_limit(write, monkeypatch):
    text = f"{hashed('a')} name=one\nb max_sequences=1\nc name=two"
    monkeypatch.setenv("DRAFTGATE_API_KEY_FILE", write(text))
    assert gateway_key(None) == "c"
    write(f"{hashed('a')} name=one")
    assert gateway_key(None) is None


class Watched:
    def __init__(self, path):
        self.path = path
        path.write_text("sk-old")
        self.ring = ring_of(path, "sk-flag", admin_key="sk-admin")
        self.watcher = KeyFileWatcher(read_key_file(str(path)), self.ring, Registry({"model": "m"}))

    def valid(self, polls=2):
        for _ in range(polls):
            self.watcher.poll()
        return [key for key in ("flag", "old", "new") if self.ring.find(f"sk-{key}".encode())]


@pytest.fixture
def watched(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    watched = Watched(tmp_path / "keys")
    assert (watched.valid(), caplog.text) == (["flag", "old"], "")
    return watched


def test_a_file_is_loaded_only_once_it_has_stopped_changing(watched):
    watched.path.write_text("sk-new\n")
    assert watched.valid(polls=1) == ["flag", "old"]
    watched.path.write_text("sk-new\nsk-old\n")
    assert watched.valid(polls=1) == ["flag", "old"]
    assert watched.valid(polls=1) == ["flag", "old", "new"]


def test_a_file_of_the_same_size_and_time_is_noticed(watched):
    before, other = watched.path.stat(), watched.path.with_name("other")
    other.write_text("sk-new")
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.replace(watched.path)
    assert watched.valid() == ["flag", "new"]


@pytest.mark.parametrize("text", ["", "\n", "# sk-old\n", "\ufeff"])
def test_an_emptied_file_revokes_its_keys_until_it_has_one_again(watched, caplog, text):
    watched.path.write_text(text)
    assert (watched.valid(polls=5), watched.watcher.error) == (["flag"], None)
    assert caplog.text.count("all of its keys are revoked") == 1
    watched.path.write_text("sk-new")
    assert watched.valid() == ["flag", "new"]


FAULTS = {
    "Cannot read": lambda path: None,
    "line 2: word 1": lambda path: path.write_text("sk-new\nsk-a b"),
    "line 1: this is not UTF-8": lambda path: path.write_bytes(b"\xff"),
    "line 2: The admin key": lambda path: path.write_text("sk-new\nsk-admin"),
    "not a plain file": os.mkfifo,
    "Too many levels": lambda path: path.symlink_to(path),
}


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.parametrize("then", ["old", "new"])
def test_a_bad_file_keeps_the_last_good_keys_and_is_logged_once(watched, caplog, cause, then):
    watched.path.unlink()
    FAULTS[cause](watched.path)
    assert watched.valid(polls=5) == ["flag", "old"]
    assert cause in watched.watcher.error
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    watched.path.unlink(missing_ok=True)
    watched.path.write_text(f"sk-{then}")
    assert (watched.valid(), watched.watcher.error) == (["flag", then], None)
    assert "sk-" not in caplog.text


def test_a_new_key_comes_with_the_line_that_admits_it(draftgate, write):
    key, line = draftgate("keys", "new", "search", "priority=-1").out.splitlines()
    assert line == f"{hashed(key)} name=search priority=-1"
    assert ring_of(write(line)).find(key.encode()).terms == Terms("search", priority=-1)
    other = json.loads(draftgate("keys", "new", "search", "--json").out)
    assert other["line"] == f"{hashed(other['key'])} name=search"
    assert (len(key), key != other["key"]) == (51, True)


@pytest.mark.parametrize("way", as_saved(KEYS))
def test_a_successor_is_added_to_the_file_with_the_limits_of_its_name(draftgate, write, way):
    path = write(saved := as_saved(KEYS)[way])
    key = draftgate("keys", "new", "batch", "--file", path).out.strip()
    assert ring_of(path).find(key.encode()).terms == BATCH
    assert terms_in(path) == MEANING | {None: BATCH}
    assert Path(path).read_bytes().startswith(saved)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_new_key_is_added_in_the_encoding_of_the_file(draftgate, write, mark, encoding):
    path = write((mark + KEYS).encode(encoding))
    key = draftgate("keys", "new", "a", "--file", path).out.strip()
    assert Path(path).read_bytes() == f"{mark}{KEYS}{hashed(key)} name=a\n".encode(encoding)


def test_the_first_key_makes_the_file_and_check_lists_it(draftgate, tmp_path):
    path = tmp_path / "keys"
    key = draftgate("keys", "new", "a", "--file", path, "max_sequences=2").out.strip()
    assert path.read_text() == f"{hashed(key)} name=a max_sequences=2\n"
    assert draftgate("keys", "check", path).out == "line 1: hash name=a max_sequences=2\n"
    (row,) = json.loads(draftgate("keys", "check", path, "--json").out)["keys"]
    assert (row["name"], row["hashed"], row["max_sequences"]) == ("a", True, 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a b"], "a name has up to 64"),
        (["a\nsk-mine"], "a name has up to 64"),
        ([""], "name has no value"),
        (["a", "max_sequence=2"], "Did you mean 'max_sequences'"),
        (["batch", "max_sequences=3"], "line 4 has the same name and other words"),
        (["a", "--limit=2"], "unrecognized arguments"),
    ],
)
def test_a_wrong_new_key_is_not_shown_and_changes_no_file(draftgate, write, words, message):
    outcome = draftgate("keys", "new", *words, "--file", path := write(KEYS))
    assert (outcome.code, outcome.out, Path(path).read_text()) == (2, "", KEYS)
    assert message in outcome.err


def test_a_key_that_cannot_be_stored_is_not_shown(draftgate, tmp_path):
    outcome = draftgate("keys", "new", "a", "--file", tmp_path / "missing/keys")
    assert (outcome.code, outcome.out, "Cannot write" in outcome.err) == (1, "", True)


def test_a_key_and_its_successor_stay_out_of_learning(draftgate, write):
    path = write("sk-one name=a learn=ON\nsk-two name=a\n")
    draftgate("keys", "new", "legal", "learn=off", "--file", path)
    draftgate("keys", "new", "legal", "--file", path)
    shown = [line.split(": ")[1] for line in draftgate("keys", "check", path).out.splitlines()]
    assert shown == ["key name=a"] * 2 + ["hash name=legal learn=off"] * 2
    rows = json.loads(draftgate("keys", "check", path, "--json").out)["keys"]
    assert [row["learn"] for row in rows] == [True, True, False, False]


REVOKED = "sk-chat-0123456789 name=chat # First\n# Others\n"
REVOKED += "sk-old-01234567890 name=edits\nsk-new-01234567890 name=edits\n"


@pytest.mark.parametrize("saved", ["bom", "crlf", "cr", "utf-16", "no last newline"])
@pytest.mark.parametrize(
    ("words", "gone"), [(["chat"], [0]), (["edits"], [2, 3]), (["edits", "--line=3"], [2])]
)
def test_revoking_takes_out_those_lines_and_no_other_byte(draftgate, tmp_path, saved, words, gone):
    (path := tmp_path / "keys").write_bytes(as_saved(REVOKED)[saved])
    inode, outcome = (
        path.stat().st_ino,
        draftgate("keys", "revoke", *words, f"--file={path}", "--json"),
    )
    assert json.loads(outcome.out)["lines"] == [number + 1 for number in gone]
    kept = "".join(line for n, line in enumerate(REVOKED.splitlines(True)) if n not in gone)
    expected = kept.encode() if saved == "no last newline" and 3 in gone else as_saved(kept)[saved]
    assert (path.read_bytes(), path.stat().st_ino) == (expected, inode)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["edit"], "Did you mean 'edits'"),
        (["sk-chat-0123456789"], "has no key of that name"),
        (["edits", "--line=1"], "Give one of 3, 4"),
    ],
)
def test_revoking_what_is_not_there_changes_nothing(draftgate, tmp_path, words, message):
    (path := tmp_path / "keys").write_text(REVOKED)
    outcome = draftgate("keys", "revoke", *words, f"--file={path}")
    assert (outcome.code, message in outcome.err, path.read_text()) == (2, True, REVOKED)
    assert "0123456789" not in outcome.err


def test_a_key_that_stands_twice_is_revoked_on_both_lines(draftgate, tmp_path):
    (path := tmp_path / "keys").write_text("sk-0123456789abcdef\n" * 2)
    outcome = draftgate("keys", "revoke", "unnamed", "--line=1", f"--file={path}")
    assert (path.read_text(), "holds no key now" in outcome.err) == ("", True)
