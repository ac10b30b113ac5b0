"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from drafters.checkpoint.hub_errors import hub_refusal

_LARGEST_HEADER = 100_000_000  # The safetensors format's own limit.


class Unreadable(Exception):
    """The check cannot read the file, although vLLM may be able to."""


class Broken(Exception):
    """The file is missing or damaged, so vLLM will fail on it too."""


class Source(Protocol):
    @property
    def name(self) -> str: ...
    def names(self) -> list[str]: ...
    def read(self, file: str) -> bytes | None: ...
    def tensor_bytes(self, file: str) -> dict[str, int]: ...


def open_source(name: str, revision: str | None = None, token: str | None = None) -> Source:
    if "://" in name or ".gguf" in name.lower():
        raise Unreadable(f"{name} is neither a folder of safetensors nor a hub repository.")
    with contextlib.suppress(OSError):
        if Path(name).is_dir():
            return Folder(name)
        if Path(name).is_file():
            raise Broken(f"{name} is a file. Name the folder that holds it and its config.json.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise Broken(f"The folder {name} does not exist. Check the path.")
    return Hub(name, revision, token)


def read_json(source: Source, file: str) -> dict[str, Any] | None:
    if (data := source.read(file)) is None:
        return None
    where, hint = f"{file} of {source.name}", "Download or export it again."
    if data.startswith(b"version https://git-lfs"):
        raise Unreadable(f"{where} is a Git LFS pointer. Run `git lfs pull` there.")
    try:
        content = json.loads(data)
    except json.JSONDecodeError as error:
        if error.pos >= len(error.doc.rstrip()) or not error.doc.rstrip().endswith(("}", "]")):
            raise Broken(f"{where} is cut short, after {len(data)} bytes. {hint}") from error
        raise Broken(
            f"{where} is not valid JSON, at line {error.lineno} ({error.msg}). Correct that line."
        ) from error
    except (ValueError, RecursionError) as error:
        raise Broken(f"{where} is not JSON text. {hint}") from error
    if not isinstance(content, dict):
        raise Broken(f"{where} is not a JSON object. {hint}")
    return content


@dataclass(frozen=True)
class Folder:
    name: str

    def names(self) -> list[str]:
        return sorted(path.name for path in Path(self.name).glob("*"))

    def read(self, file: str) -> bytes | None:
        try:
            return Path(self.name, file).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise Unreadable(f"Cannot read {error.filename}: {error.strerror}.") from error

    def tensor_bytes(self, file: str) -> dict[str, int]:
        return _header(Path(self.name, file))


@dataclass(frozen=True)
class Hub:
    name: str
    revision: str | None
    token: str | None

    def names(self) -> list[str]:
        import huggingface_hub as hub

        try:
            with self._explained():
                return list(hub.list_repo_files(self.name, **self._options()))
        except Unreadable:
            config = hub.try_to_load_from_cache(self.name, "config.json", revision=self.revision)
            if not isinstance(config, str):
                raise
            return Folder(str(Path(config).parent)).names()

    def read(self, file: str) -> bytes | None:
        import huggingface_hub as hub

        with self._explained():
            try:
                if hub.try_to_load_from_cache(self.name, file, revision=self.revision) is None:
                    # This fails at once with no network, where a download retries for 30 s.
                    url = hub.hf_hub_url(self.name, file, revision=self.revision)
                    hub.get_hf_file_metadata(url, token=self.token, timeout=10)
                return Path(hub.hf_hub_download(self.name, file, **self._options())).read_bytes()
            except hub.errors.LocalEntryNotFoundError:
                raise
            except hub.errors.EntryNotFoundError:
                return None

    def tensor_bytes(self, file: str) -> dict[str, int]:
        import huggingface_hub as hub

        with self._explained():
            cached = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            if not isinstance(cached, str):
                header = hub.parse_safetensors_file_metadata(self.name, file, **self._options())
                spans = {name: tensor.data_offsets for name, tensor in header.tensors.items()}
                return {name: end - start for name, (start, end) in spans.items()}
        return _header(Path(cached))

    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "token": self.token}

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import constants, errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise Unreadable(hub_refusal(self.name, error)) from error
        except errors.RevisionNotFoundError as error:
            raise Broken(
                f"{self.name} has no revision {self.revision!r}. Name a branch, tag or commit."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise Broken(hub_refusal(self.name, error)) from error
        except errors.HFValidationError as error:
            raise Unreadable(f"{self.name} is neither a folder nor a hub name.") from error
        except Exception as error:  # The error's type depends on the hub client's HTTP library.
            if constants.HF_HUB_OFFLINE:
                raise Unreadable(
                    f"{self.name} is not all in the cache, and HF_HUB_OFFLINE is set."
                ) from error
            raise Unreadable(
                hub_refusal(self.name, error)
                or f"Cannot reach {self.name} on Hugging Face ({type(error).__name__}). "
                "Check the network and any proxy."
            ) from error


@dataclass(frozen=True)
class Subfolder:
    """A drafter that ships inside its target's checkpoint."""

    parent: Source
    folder: str

    @property
    def name(self) -> str:
        return f"{self.parent.name}/{self.folder}"

    def names(self) -> list[str]:
        if isinstance(self.parent, Folder):
            return Folder(self.name).names()
        prefix = f"{self.folder}/"
        return [name[len(prefix) :] for name in self.parent.names() if name.startswith(prefix)]

    def read(self, file: str) -> bytes | None:
        return self.parent.read(f"{self.folder}/{file}")

    def tensor_bytes(self, file: str) -> dict[str, int]:
        return self.parent.tensor_bytes(f"{self.folder}/{file}")


def _header(path: Path) -> dict[str, int]:
    """The size of each tensor. The safetensors library would refuse a header with no weights."""
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size if size < _LARGEST_HEADER else 0))
        header.pop("__metadata__", None)
        spans = {name: tensor["data_offsets"] for name, tensor in header.items()}
        sizes = {name: int(end - start) for name, (start, end) in spans.items()}
        stored = path.stat().st_size - 8 - size
    except OSError as error:
        raise Unreadable(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise Unreadable(f"{path} has no safetensors header. Download it again.") from error
    # A bare header, as kept for planning a deployment, is not a broken download.
    if 0 < stored < sum(sizes.values()):
        raise Broken(f"{path} is shorter than its header says. Download it again.")
    return sizes
