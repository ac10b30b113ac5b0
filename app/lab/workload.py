"""The prompts of a run: a built-in workload, or the user's file."""

import json
from pathlib import Path
from typing import Any

from app.errors import UsageError, suggest
from app.files import read_text

Conversation = list[dict[str, Any]]

_FOLDER = Path(__file__).parent / "workloads"
_ROW = 'Write one JSON object to a line, with "prompt", "question" or "messages".'


def built_in() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.jsonl"))


def load_workload(name: str) -> list[Conversation]:
    folded = name.lower().replace("_", "-")
    path = _FOLDER / f"{folded}.jsonl" if folded in built_in() else Path(name).expanduser()
    if not path.exists():
        advice = suggest(folded, built_in(), f"Name a file, or one of {', '.join(built_in())}.")
        raise UsageError(f"There is no workload or file called {name!r}. {advice}")

    text = read_text(path, "workload")
    # Not splitlines(), which also splits at characters that a prompt may hold.
    lines = {
        f"{path}, line {n}": line for n, line in enumerate(text.split("\n"), 1) if line.strip()
    }
    rows: dict[str, Any]
    if path.suffix.lower() == ".txt":
        rows = {where: line.strip() for where, line in lines.items()}
    elif text.lstrip().startswith("["):
        rows = {f"{path}, item {n}": row for n, row in enumerate(_parse(text, str(path)), 1)}
    else:
        rows = {where: _parse(line, where) for where, line in lines.items()}
    if not rows:
        raise UsageError(f"{path} holds no prompts. {_ROW}")
    return [_conversation(row, where) for where, row in rows.items()]


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if "\n" in text else ""
        raise UsageError(
            f"{where}{line}: this is not valid JSON ({error.msg}). {_ROW} "
            "Plain prompts, one to a line, go in a .txt file."
        ) from error


def _conversation(row: Any, where: str) -> Conversation:
    fields = _fold_keys(row) if isinstance(row, dict) else {"prompt": row}
    if (messages := fields.get("messages")) is not None:
        if isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages):
            conversation = [_fold_keys(message) for message in messages]
            if all("role" in message for message in conversation):
                return conversation
        raise UsageError(f'{where}: "messages" is wrong. List objects with "role" and "content".')
    prompt = fields.get("prompt") or fields.get("question")
    if not isinstance(prompt, str) or not prompt.strip():
        raise UsageError(f"{where}: there is no prompt here. {_ROW}")
    return [{"role": "user", "content": prompt}]


def _fold_keys(row: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in row.items()}
