"""Read the key file. A line has one key, then words such as `name=search`.

No message quotes a line, because any part of a wrong line may be a key.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..config.keys import checked_key
from ..errors import UsageError
from ..utils.files import read_text
from ..utils.text import nearest, suggest

UNNAMED = "unnamed"
HASH_PREFIX = "sha256:"

_MAX_FILE_BYTES = 16 << 20
_MAX_MESSAGES = 10
_MAX_NUMBER = 10**12
_LOWEST = {
    "max_sequences": 1,
    "requests_per_minute": 1,
    "tokens_per_minute": 1,
    "priority": -_MAX_NUMBER,
}
WORDS = ("name", *_LOWEST, "learn")
# Such a name is safe in a label and in a log line, and a spreadsheet does not read it as a formula.
_NAME = re.compile(r"\w[\w.@/-]{0,63}")
_NUMBER = re.compile(r"[-+]?[0-9](?:_?[0-9]){0,15}")
_HEX_DIGEST = re.compile(r"[0-9a-fA-F]{64}")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_EQUALS = re.compile(r" ?= ?")
_ONE_KEY = "Write each key alone at the start of a line, with its words after it on the same line."
# Common mistakes at the start of a line. Accepting one as a key would make a key easy to guess.
_NOT_KEYS = {
    re.compile(r"[^,;]*[,;]"): "has a comma or a semicolon, which separates nothing here",
    re.compile(r"[A-Za-z_]\w*=[^=]"): "has the form VARIABLE=KEY",
    re.compile(r"""(["'`]).*\1$"""): "is in quotes",
    re.compile(r"""[\[<{][\w"'.-]*[\]>}]$"""): "is in brackets",
    re.compile(r"[A-Za-z_][\w-]*:$|(\W)\1*$"): "is a heading or a rule, with no # before it",
}
_OTHER_HASH = re.compile(
    r"(?i)(?:sha|md|blake)[\w-]{0,8}[:=-][0-9a-f]{32,}$"
    r"|\$(?:2[aby]|[156y]|apr1|argon2\w+)\$.{30}"
)


@dataclass(frozen=True, slots=True)
class Terms:
    """A key's name, limits, priority and privacy, as the words after it give them."""

    name: str | None = None
    max_sequences: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    priority: int | None = None
    # Whether a drafter may be trained on the key's requests.
    learn: bool = True

    @property
    def limited(self) -> bool:
        return bool(self.max_sequences or self.requests_per_minute or self.tokens_per_minute)

    def __str__(self) -> str:
        values = asdict(self) | {"learn": None if self.learn else "off"}
        return " ".join(f"{k}={value}" for k, value in values.items() if value is not None)


BARE = Terms()


@dataclass(frozen=True, slots=True)
class Key:
    digest: bytes = field(repr=False)
    terms: Terms = BARE
    line: int = 0
    # None if the file has only the key's hash.
    text: str | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.terms.name or UNNAMED


@dataclass(frozen=True)
class KeyFile:
    path: Path
    text: str = field(repr=False)
    keys: Mapping[bytes, Key]
    warnings: list[str]


def digest_of(key: str | bytes) -> bytes:
    return hashlib.sha256(os.fsencode(key)).digest()


# What `echo $KEY | sha256sum` gives if the variable is not set, with and without `-n`.
_HASHES_OF_NOTHING = (digest_of(""), digest_of("\n"))


def is_hash(text: str) -> bool:
    return text.lower().startswith(HASH_PREFIX)


def read_key(text: str, where: str, terms: Terms = BARE, line: int = 0) -> Key:
    """Read a key or its hash. A client must send the key: the hash itself is never accepted."""
    if is_hash(text):
        return Key(_read_hash(text, where), terms, line)
    return Key(digest_of(text), terms, line, text)


def read_key_file(name: str | None) -> KeyFile | None:
    if name is None:
        return None
    path = Path(name).expanduser()
    return parse_key_file(path, read_key_text(path))


def read_key_text(path: Path) -> str:
    return read_text(path, "key file", _MAX_FILE_BYTES)


def parse_key_file(path: Path, text: str, *, may_be_empty: bool = False) -> KeyFile:
    reader = _Reader(path)
    for number, line in enumerate(text.split("\n"), 1):
        reader.read(line, number)
    reader.check_names()
    if reader.errors:
        raise UsageError("\n".join(_first_of(reader.errors, path)))
    if not (reader.keys or may_be_empty):  # This is how a secret that failed to mount looks.
        raise UsageError(f"The key file {path} holds no key. Write one key to a line.")
    return KeyFile(path, text, reader.keys, _first_of(reader.warnings, path))


def read_terms(words: Iterable[str], where: str) -> Terms:
    values: dict[str, Any] = {}
    for position, word in enumerate(words, 1):
        name, equals, value = _split_word(word)
        if name not in WORDS:
            otherwise = f"A line has one key, and then any of {'=, '.join(WORDS)}=."
            hint = suggest(name[:64], WORDS, otherwise)
            raise UsageError(f"{where}: word {position} after the key is unknown. {hint}")
        if not (equals and value):
            raise UsageError(f"{where}: {name} has no value. Write it as {name}=VALUE.")
        if name in values:
            raise UsageError(f"{where}: {name} is given twice. Keep one.")
        if value[0] == value[-1] and value[0] in "\"'":
            value = value[1:-1]
        values[name] = _value(name, value, where)
    return Terms(**values)


def _split_word(word: str) -> tuple[str, str, str]:
    name, equals, value = word.partition("=")
    return name.lower().replace("-", "_"), equals, value


def _value(name: str, value: str, where: str) -> str | int | bool:
    if name == "learn":
        return _learn(value, where)
    return _name(value, where) if name == "name" else _number(name, value, where)


def _learn(value: str, where: str) -> bool:
    if value.lower() not in ("on", "off"):
        raise UsageError(f"{where}: learn is on or off. Write learn=off to keep the key out.")
    return value.lower() == "on"


def _name(value: str, where: str) -> str:
    if not _NAME.fullmatch(value):
        raise UsageError(
            f"{where}: a name has up to 64 letters, digits and the signs _ . @ / -, and begins "
            "with a letter or a digit. Change the name."
        )
    if value == UNNAMED:
        raise UsageError(f"{where}: keys with no name are counted as {UNNAMED}. Use another name.")
    return value


def _number(name: str, value: str, where: str) -> int:
    if _NUMBER.fullmatch(value) and _LOWEST[name] <= int(value) <= _MAX_NUMBER:
        return int(value)
    if name == "priority":
        raise UsageError(f"{where}: priority is a whole number, such as 10 or -1. Write digits.")
    raise UsageError(
        f"{where}: {name} is a whole number from 1 to 10^12. Write it in digits, such as 60000, "
        "or leave the word out for no limit."
    )


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._by_name: dict[str, Key] = {}
        self.keys: dict[bytes, Key] = {}
        self.errors: list[str] = []
        self.warnings: list[str] = []

    def read(self, line: str, number: int) -> None:
        if not (words := _COMMENT.sub("", line).split()):
            return
        where = f"{self._path}, line {number}"
        try:
            self._add(self._key(words, number, where), where)
        except UsageError as error:
            self.errors.append(str(error))

    def check_names(self) -> None:
        self.errors += [
            f"{self._path}, line {key.line}: the name is itself a key, and names are logged. "
            "Use another name."
            for name, key in self._by_name.items()
            if digest_of(name.encode()) in self.keys
        ]

    def _key(self, words: list[str], number: int, where: str) -> Key:
        text, *rest = words
        if not (text.isascii() and text.isprintable()):
            raise UsageError(
                f"{where}: a key has only visible ASCII characters. Type it again, and put a # "
                "before a comment."
            )
        checked_key(text, where)
        if not is_hash(text):
            _refuse_other_forms(text, where)
        terms = read_terms(_EQUALS.sub("=", " ".join(rest)).split(), where) if rest else BARE
        return read_key(text, where, terms, number)

    def _add(self, key: Key, where: str) -> None:
        if (earlier := self.keys.setdefault(key.digest, key)) is not key:
            message = f"{where}: this key is also on line {earlier.line}. Remove one of the two."
            if not key.terms == earlier.terms == BARE:
                raise UsageError(message)
            self.warnings.append(message)
        elif (name := key.terms.name) and self._by_name.setdefault(name, key).terms != key.terms:
            raise UsageError(
                f"{where}: line {self._by_name[name].line} has the same name and other words. "
                "Keys with one name share their limits, so give both the same words."
            )


def _refuse_other_forms(text: str, where: str) -> None:
    """Refuse the first word of a line if it looks like a mistake and not like a key."""
    if _OTHER_HASH.match(text):
        raise UsageError(
            f"{where}: this is a hash in a form that Draftgate does not read. Write {HASH_PREFIX} "
            "and the key's SHA-256 digest, or make a key with `draftgate keys new`."
        )
    name, equals, _ = _split_word(text)
    cause = next((cause for form, cause in _NOT_KEYS.items() if form.match(text)), None)
    if (equals and nearest(name[:64], WORDS, cutoff=0.75)) or name in WORDS:
        cause = "begins with a word, and not with its key"
    if cause:
        raise UsageError(
            f"{where}: this {cause}. {_ONE_KEY} If this really is your key, store its hash."
        )


def _read_hash(text: str, where: str) -> bytes:
    digits = text[len(HASH_PREFIX) :]
    if not _HEX_DIGEST.fullmatch(digits):
        raise UsageError(
            f"{where}: a hash is {HASH_PREFIX} and 64 hexadecimal digits. Copy it again, or make "
            "a key with `draftgate keys new`."
        )
    if (digest := bytes.fromhex(digits)) in _HASHES_OF_NOTHING:
        raise UsageError(
            f"{where}: this is the hash of an empty key, perhaps from a variable that is not set. "
            "Hash the key itself."
        )
    return digest


def _first_of(messages: list[str], path: Path) -> list[str]:
    more = len(messages) - _MAX_MESSAGES
    return messages[:_MAX_MESSAGES] + ([f"{path} has {more} more such lines."] if more > 0 else [])
