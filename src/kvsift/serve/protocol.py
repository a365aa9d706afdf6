"""OpenAI's requests and errors."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kvsift.engine.reuse import Reuse

MOST_CHOICES = 16

# These do not change an answer.
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
}
# Each is accepted only at the value that asks for nothing.
_UNSUPPORTED = {
    "logprobs": False,
    "top_logprobs": 0,
    "echo": False,
    "suffix": "",
    "best_of": 1,
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
    "modalities": ["text"],
}
_KINDS = {401: "authentication_error", 429: "rate_limit_error"}

Name = Annotated[str, Field(max_length=200)]
Stop = Annotated[str, Field(min_length=1, max_length=200)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool = False


class Generation(_Strict):
    model_config = ConfigDict(extra="forbid")

    model: Name | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int | None = Field(None, ge=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=16)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    policy: Name | None = None
    budget: int | float | Name | None = None
    repeat: Name | None = None
    reuse_documents: bool | None = None
    reuse: Reuse | None = None
    keep: list[str] = []
    focus: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {n: value for n, value in body.items() if value is not None and n not in _IGNORED}
        for name, nothing in _UNSUPPORTED.items():
            value = given.pop(name, nothing)
            if value != nothing or type(value) is not type(nothing):
                raise ApiError(400, f"{name} is not supported.", "unsupported_parameter", name)
        for name in ("stop", "prompt", "keep"):
            if isinstance(given.get(name), str):
                given[name] = [given[name]]
        if "max_completion_tokens" in given:
            given["max_tokens"] = given.pop("max_completion_tokens")
        return given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:100] or None
            raise ApiError(400, f"{where or 'The body'}: {first['msg']}.", param=where) from None


class Part(_Strict):
    type: Literal["text"]
    text: str


class ChatMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _as_parts(cls, message: Any) -> Any:
        if isinstance(message, dict) and isinstance(text := message.get("content"), str):
            return message | {"content": [{"type": "text", "text": text}]}
        return message


class ChatRequest(Generation):
    messages: list[ChatMessage] = Field(min_length=1)


class CompletionRequest(Generation):
    prompt: list[str] = Field(min_length=1, max_length=MOST_CHOICES)
