"""OpenAI's requests, with vLLM's further fields and kvsift's own."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kvsift.engine.reuse import Reuse
from kvsift.serve.errors import ApiError

MOST_CHOICES = 16
_MOST_LOGPROBS = 20

# These do not change an answer.
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
}
# Each is accepted only at the value that asks for nothing.
_UNSUPPORTED = {
    "suffix": "",
    "best_of": 1,
    "modalities": ["text"],
    "functions": [],
    "use_beam_search": False,
    "length_penalty": 1,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "add_generation_prompt": True,
    "continue_final_message": False,
    "priority": 0,
}

Json = dict[str, Any]
Name = Annotated[str, Field(max_length=200)]
Stop = Annotated[str, Field(max_length=200)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Token = Annotated[int, Field(ge=0)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Body(_Strict):
    model_config = ConfigDict(extra="forbid")
    _unsupported: ClassVar[Json] = _UNSUPPORTED

    model: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _before(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {n: value for n, value in body.items() if value is not None and n not in _IGNORED}
        for name, nothing in cls._unsupported.items():
            if given.pop(name, nothing) != nothing:
                raise ApiError(400, f"{name} is not supported.", "unsupported_parameter", name)
        return cls._tidied(given)

    @classmethod
    def _tidied(cls, given: Json) -> Json:
        return given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:100] or None
            if first["type"] == "extra_forbidden":
                message = f"This server does not take a field called {where}."
                raise ApiError(400, message, "unknown_parameter", where) from None
            raise ApiError(400, f"{where or 'The body'}: {first['msg']}.", param=where) from None


class StreamOptions(_Strict):
    include_usage: bool = False


class JsonSchema(_Strict):
    definition: Json = Field({}, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generation(Body):
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, le=2**31)
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=16)
    stop_token_ids: list[Token] = Field([], max_length=64)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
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

    @property
    def likeliest(self) -> int | None:
        """If log-probabilities are wanted, how many beside each token's own."""
        raise NotImplementedError

    @classmethod
    def _tidied(cls, given: Json) -> Json:
        for name in ("stop", "keep"):
            if isinstance(given.get(name), str):
                given[name] = [given[name]]
        if "max_completion_tokens" in given:
            given["max_tokens"] = given.pop("max_completion_tokens")
        return given


class Part(_Strict):
    type: Literal["text"]
    text: str


class CalledFunction(_Strict):
    name: Name
    arguments: str = ""


class Call(_Strict):
    id: Name | None = None
    function: CalledFunction


class ChatMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] = []
    name: Name | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] = []
    tool_call_id: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_parts(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        given = {name: value for name, value in message.items() if value is not None}
        if "function_call" in given:
            raise ApiError(400, "function_call is not supported. Use tool_calls.", param="messages")
        if isinstance(text := given.get("content"), str):
            given["content"] = [{"type": "text", "text": text}]
        return {"reasoning_content": given.get("reasoning")} | given


class Function(_Strict):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class Conversation(_Strict):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    reasoning_effort: Name | None = None
    chat_template_kwargs: Json = {}


class ChatRequest(Generation, Conversation):
    model_config = Body.model_config
    _unsupported = _UNSUPPORTED | {"echo": False}

    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_LOGPROBS)

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class CompletionRequest(Generation):
    _unsupported = _UNSUPPORTED | {"tools": [], "tool_choice": "none", "top_logprobs": 0}

    prompt: list[str | list[Token]] = Field(min_length=1, max_length=MOST_CHOICES)
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=_MOST_LOGPROBS)

    @property
    def likeliest(self) -> int | None:
        return self.logprobs

    @classmethod
    def _tidied(cls, given: Json) -> Json:
        prompt = given.get("prompt")
        if isinstance(prompt, str) or (
            isinstance(prompt, list) and prompt and type(prompt[0]) is int
        ):
            given["prompt"] = [prompt]
        if given.get("logprobs") is False:
            del given["logprobs"]
        given.pop("parallel_tool_calls", None)
        return super()._tidied(given)


class TokenizeRequest(Body, Conversation):
    model_config = Body.model_config

    messages: list[ChatMessage] = []
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: list[Token]
