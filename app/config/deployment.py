"""The schema of a deployment."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    field_validator,
)

import drafters
from drafters.base import fold
from drafters.fit.pair import Lengths, Settings
from drafters.presets import presets

from .. import defaults


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would read `yes` as 1.
        raise ValueError("it should be a number")
    return value


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Limit = Annotated[Whole, Field(ge=1, le=2**40)]
Size = Annotated[ByteSize, BeforeValidator(_not_boolean), Field(ge=1)]
LogFormat = Annotated[Literal["text", "json"], BeforeValidator(lambda name: fold(str(name)))]

# With `--learn`, these methods need no checkpoint. The first is the default.
NEW_HEADS = ("eagle3", "dflash", "dspark")
MAX_STEERED_TOKENS = 128
MAX_LOOKUP_TOKENS = 127
_LOOKUPS = ("request", "shared", "off")
_LIMIT: TypeAdapter[int] = TypeAdapter(Limit)


class Drafter(BaseModel):
    # Any other key belongs to vLLM's speculative config, and the installed vLLM checks it.
    model_config = ConfigDict(extra="allow", frozen=True)

    method: Name | None = None
    model: Name | None = None
    # None means `auto`, but falls back to a fixed K where a changing K is unsafe.
    num_speculative_tokens: int | Literal["auto"] | None = None
    max_speculative_tokens: Annotated[Whole, Field(ge=1, le=MAX_STEERED_TOKENS)] | None = None
    # None means `request` with `auto`, and `off` with a fixed K or where the lookup is unsafe.
    lookup: Literal["request", "shared", "off"] | None = None
    max_lookup_tokens: Annotated[Whole, Field(ge=1, le=MAX_LOOKUP_TOKENS)] | None = None
    # 0 keeps the whole vocabulary, and None leaves the choice to `speculation.vocabulary.plan`.
    draft_vocab_size: Annotated[Whole, Field(ge=0, multiple_of=16)] | None = None

    @field_validator("num_speculative_tokens", mode="before")
    @classmethod
    def _k(cls, value: Any) -> Any:
        if value is None or str(value).strip().lower() == "auto":
            return value and "auto"
        if str(value) == "0":
            raise ValueError("K is at least 1; to serve with no drafter, set the method to none")
        try:
            return _LIMIT.validate_python(value)
        except ValidationError:
            raise ValueError("it should be auto, or a whole number from 1") from None

    @field_validator("lookup", mode="before")
    @classmethod
    def _lookup(cls, value: Any) -> Any:
        if value is None:
            return None
        name = "off" if value is False else fold(str(value))  # YAML reads a bare `off` as false.
        if name not in _LOOKUPS:
            raise ValueError("it should be request, shared or off")
        return name

    @property
    def settings(self) -> Settings:
        k, max_k = self.num_speculative_tokens, self.max_speculative_tokens
        return Settings(k, max_k, self.lookup, self.max_lookup_tokens)

    @property
    def asks_for_lookup(self) -> bool:
        return self.settings.asks_for_lookup

    @property
    def fixed_tokens(self) -> int | None:
        """K, or None if it is auto, explicitly or by default."""
        return self.settings.fixed_k

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def speculative_config(self, start: int | None = None) -> dict[str, Any] | None:
        """vLLM's speculative config. vLLM needs a number for K, so `auto` becomes `start`."""
        tokens = self.fixed_tokens or start
        if self.method is None:  # vLLM then tells the method from the checkpoint.
            config = {"model": self.model, "num_speculative_tokens": tokens, **self.options}
            return {key: value for key, value in config.items() if value is not None} or None
        return drafters.find(self.method).speculative_config(self.model, tokens, self.options)


class Server(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    # As in vLLM, an empty host means every interface.
    host: str = defaults.HOST
    port: Whole = Field(default=defaults.PORT, ge=0, le=65535)
    metrics_window: Whole = Field(default=defaults.METRICS_WINDOW, ge=1, le=3600)
    skip_check: bool = False
    api_key_file: Name | None = None
    no_auth: bool = False
    close_metrics: bool = False
    close_adapters: bool = False
    share_cache: bool = False
    max_body_bytes: Size = ByteSize(defaults.MAX_BODY_BYTES)
    # `body_budget` gives the default.
    max_total_body_bytes: Size | None = None
    # Python and pydantic hit their own recursion limits a little beyond 200.
    max_json_depth: Whole = Field(default=defaults.MAX_JSON_DEPTH, ge=4, le=200)
    max_json_items: Limit = defaults.MAX_JSON_ITEMS
    max_json_numbers: Limit = defaults.MAX_JSON_NUMBERS
    max_n: Limit = defaults.MAX_N
    max_prompts: Limit = defaults.MAX_PROMPTS
    # None follows the model's context.
    max_prompt_chars: Limit | None = None
    client_timeout: Limit = defaults.CLIENT_TIMEOUT
    stall_timeout: Limit = defaults.STALL_TIMEOUT
    # None follows vLLM's own log.
    log_format: LogFormat | None = None
    record: Name | None = None
    record_sample_rate: Annotated[Number, Field(gt=0, le=1)] = 1
    record_max_bytes: Size = ByteSize(defaults.RECORD_MAX_BYTES)
    learn: Name | None = None
    # At 0 the gateway trains nothing, and only follows the checkpoints in the folder.
    learn_share: Annotated[Number, Field(ge=0, le=1)] = defaults.LEARN_SHARE
    learn_min_gain: Annotated[Number, Field(ge=0, le=100)] = defaults.LEARN_MIN_GAIN
    # None follows the size of the target's hidden states.
    learn_buffer_bytes: Size | None = None

    @field_validator("record", "learn")
    @classmethod
    def _folder(cls, value: str | None) -> str | None:
        """Someone who takes the option for a switch must not get a folder named `off`."""
        if fold(str(value)) in ("on", "true", "yes"):
            raise ValueError("it should name a folder, such as /data/traffic or /data/learnt")
        return None if fold(str(value)) in ("off", "false", "no", "none") else value

    @property
    def body_budget(self) -> int:
        """The limit on all request bodies together. It is never below the limit on one."""
        default = max(defaults.MAX_TOTAL_BODY_BYTES, 8 * self.max_body_bytes)
        return max(self.max_total_body_bytes or default, self.max_body_bytes)


class Deployment(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    preset: Annotated[str, AfterValidator(fold)] | None = None
    model: Name | None = None
    drafter: Drafter = Drafter()
    # The options of `vllm serve`. Only vLLM knows them all, so its parser checks them.
    engine: dict[str, Any] = Field(default_factory=dict, repr=False)
    server: Server = Server()

    # The other fields are no part of the file: `read_file` refuses them, and no dump has them.
    # The flags that are left for vLLM's parser. They beat `engine`.
    engine_flags: tuple[str, ...] = Field(default=(), exclude=True, repr=False)
    origins: dict[tuple[str, ...], str] = Field(default_factory=dict, exclude=True, repr=False)
    # As in `invocation.Invocation`.
    arguments: tuple[str, ...] = Field(default=(), exclude=True, repr=False)
    secret_flags: tuple[str, ...] = Field(default=(), exclude=True, repr=False)
    # `preflight` sets these three from the fit check.
    lengths: Lengths | None = Field(default=None, exclude=True)
    cache_share: float | None = Field(default=None, exclude=True)
    attention_backend: str | None = Field(default=None, exclude=True)
    # With `--learn`, the device memory to keep free for the trainer. `learning.plan` sets it.
    trainer_bytes: int | None = Field(default=None, exclude=True)

    @property
    def preset_tokens(self) -> int | None:
        """The preset's K, at which `auto` starts, if the preset's drafter is the one in use."""
        drafter = presets()[self.preset].drafter if self.preset else {}
        if any(drafter.get(key) != getattr(self.drafter, key) for key in ("method", "model")):
            return None
        return drafter.get("num_speculative_tokens")

    @property
    def environment(self) -> Mapping[str, str]:
        """The preset's variables. A variable that is already set beats them."""
        return presets()[self.preset].environment if self.preset else {}

    def origin(self, *key: str) -> str:
        """Where a setting was written: a file and line, a variable or a flag."""
        return self.origins.get(key, ".".join(key))
