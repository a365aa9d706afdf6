"""The base of every request body. It ignores or refuses extra fields, and reports one error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kvsift.protocol.errors import ApiError

T = TypeVar("T")
Json = dict[str, Any]
Name = Annotated[str, Field(max_length=200)]
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list that stops at its first wrong item. pydantic would otherwise describe every one."""

# These are safe to ignore: labels, hints on speed or style, and options of refused features.
IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "verbosity",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "session_id",
    "stream_interval",
    "spaces_between_special_tokens",
    "truncation_side",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "mm_payload",
    "return_mm_kwargs",
    "routed_experts_prompt_start",
}
# These fields are accepted only if null, or with the value here, which has no effect.
UNSUPPORTED: Json = {
    "suffix": "",
    "best_of": 1,
    "modalities": ["text"],
    "audio": None,
    "functions": [],
    "function_call": "none",
    "moderation": None,
    "web_search_options": None,
    "use_beam_search": False,
    "length_penalty": 1,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "add_generation_prompt": True,
    "continue_final_message": False,
    "priority": 0,
    "chat_template": None,
    "documents": [],
    "structured_outputs": None,
    "thinking_token_budget": None,
    "truncate_prompt_tokens": None,
    "allowed_token_ids": None,
    "bad_words": [],
    "repetition_detection": None,
    "watermarking": False,
    "prompt_embeds": None,
    "prompt_logprobs": None,
    "logprob_token_ids": None,
    "return_tokens_as_token_ids": False,
    "return_token_ids": False,
    "return_token_offsets": False,
    "return_token_strs": False,
    "return_prompt_text": False,
    "return_weight_versions": False,
    "kv_transfer_params": None,
    "ec_transfer_params": None,
    "vllm_xargs": {},
}


def unsupported(what: str, param: str, advice: str = "") -> ApiError:
    message = f"{what} is not supported. {advice}".strip()
    return ApiError(400, message, "unsupported_parameter", param)


def without_nulls(values: Json) -> Json:
    """Drops the fields that are null, which clients send in place of missing ones."""
    return {name: value for name, value in values.items() if value is not None}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @classmethod
    def parse_values(cls, values: Json) -> Self:
        with _first_error():
            return cls.model_validate(values)


class Body(Strict):
    _ignored: ClassVar[set[str]] = IGNORED
    _unsupported: ClassVar[Json] = UNSUPPORTED

    model: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        values = cls._normalized(without_nulls(body))
        fields = cls.model_fields
        for name, value in values.items():
            if name in fields or name in cls._ignored:
                continue
            if name not in cls._unsupported:
                message = f"This server does not take a field called {name[:100]}."
                raise ApiError(400, message, "unknown_parameter", name[:100])
            if value != cls._unsupported[name]:
                raise unsupported(name, name)
        return values

    @classmethod
    def _normalized(cls, values: Json) -> Json:
        """Rewrites each field that has several forms into one form."""
        return values

    @classmethod
    def parse(cls, body: bytes) -> Self:
        with _first_error():
            return cls.model_validate_json(body)


@contextmanager
def _first_error() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))[:100] or None
        raise ApiError(400, f"{field or 'The body'}: {first['msg']}.", param=field) from None
