"""What the API process decided at the start, for the engine core and the workers to read.

Each is kept in vLLM's `additional_config`, which reaches every process. vLLM hashes that as JSON,
so it holds the fields and not the object.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol, Self


class _HasAdditionalConfig(Protocol):
    """A `VllmConfig`, or the parsed arguments from which one is built."""

    additional_config: Any


@dataclass(frozen=True)
class _Settings:
    def store(self, config: _HasAdditionalConfig) -> None:
        ours = {f"draftgate.{type(self).__name__}": asdict(self)}
        config.additional_config = {**(config.additional_config or {}), **ours}

    @classmethod
    def of(cls, config: _HasAdditionalConfig) -> Self | None:
        stored = config.additional_config.get(f"draftgate.{cls.__name__}")
        return None if stored is None else cls(**stored)

    @classmethod
    def required(cls, config: _HasAdditionalConfig) -> Self:
        if (settings := cls.of(config)) is None:
            raise RuntimeError(f"Draftgate's {cls.__name__} did not reach this process.")
        return settings


@dataclass(frozen=True)
class HookSettings(_Settings):
    # The classes that vLLM or the user chose, which ours extend. None is vLLM's own scheduler.
    worker_cls: str
    scheduler_cls: str | None = None
    # The names of the patches that each worker applies.
    worker_patches: Sequence[str] = ()
    # The dotted names of further classes that go in front of the scheduler.
    scheduler_mixins: Sequence[str] = ()


@dataclass(frozen=True)
class SteeringSettings(_Settings):
    # The values that K moves between, rising from 0.
    k_values: list[int]
    # Where K starts. It stays there unless it is `auto`, and returns there if the policy fails.
    fixed_k: int
    auto: bool


@dataclass(frozen=True)
class LookupSettings(_Settings):
    # Whether a request may also copy from the earlier answers of its scope.
    shared: bool
    # The most tokens that the drafter itself proposes.
    max_k: int
    # How many draft tokens a step may verify for each request, where the whole batch has one
    # width. They rise from 0, and the last is vLLM's `num_speculative_tokens`.
    widths: list[int]
    # Whether the lookup stays on while K is pinned at a number above 0.
    with_fixed_k: bool
    # Whether the drafter makes its whole draft in one pass, as DFlash does.
    drafts_a_block: bool = False
    # The most tokens that a step may have and still run as a CUDA graph. None with no graphs.
    graph_tokens: int | None = None


@dataclass(frozen=True)
class SwapSettings(_Settings):
    """It is stored only if the drafter's weights may be replaced."""

    # The device memory to keep free for the trainer of `--learn`. None if there is no trainer.
    trainer_bytes: int | None = None


@dataclass(frozen=True)
class SampledDraftSettings(_Settings):
    """It is stored only if the drafter draws with the target's noise."""


@dataclass(frozen=True)
class VocabularySettings(_Settings):
    """It is stored only if the drafter drafts from a part of its head."""

    # The rows that each rank keeps.
    size: int
