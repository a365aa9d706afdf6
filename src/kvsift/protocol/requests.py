"""The schemas of chat, completion and tokenising requests, with vLLM's fields and ours."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvsift.engine.sampling_params import Reuse
from kvsift.protocol.bodies import UNSUPPORTED, Body, Items, Json, Name, Strict
from kvsift.protocol.conversation import ChatMessage, Conversation

MAX_CHOICES = 16
MAX_LOGPROBS = 20

Stops = Annotated[Items[Annotated[str, Field(max_length=200)]], Field(max_length=16)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Token = Annotated[int, Field(ge=0)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]


def _as_pairs(values: Any) -> list[tuple[Any, Any]]:
    """Turns a map into a list, since some versions of pydantic have `fail_fast` only for lists."""
    if not isinstance(values, dict):
        raise ValueError("it should be an object")
    return list(values.items())


class StreamOptions(Strict):
    include_usage: bool = False


class JsonSchema(Strict):
    definition: Json = Field({}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class SharedOptions(Body):
    """The fields that have one name and one meaning in every API that is served."""

    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, le=2**31)
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    seed: int | None = None
    ignore_eos: bool = False
    stream: bool = False
    policy: Name | None = None
    budget: int | float | Name | None = None
    repeat: Name | None = None
    reuse_documents: bool | None = None
    reuse: Reuse | None = None
    check: Literal["report", "exact", "none"] | None = None
    keep: Items[str] = Field([])
    focus: str | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    @classmethod
    def _normalized(cls, values: Json) -> Json:
        if isinstance(values.get("keep"), str):
            values["keep"] = [values["keep"]]
        return values


class GenerationRequest(SharedOptions):
    max_tokens: int | None = Field(None, ge=1)
    logit_bias: Annotated[Items[tuple[TokenKey, Bias]], BeforeValidator(_as_pairs)] = Field([])
    stop: Stops = Field([])
    stop_token_ids: Items[Token] = Field([], max_length=64)
    response_format: ResponseFormat = ResponseFormat(type="text")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()

    @property
    def num_logprobs(self) -> int | None:
        """How many alternatives to give for each token, or None for no log-probabilities."""
        raise NotImplementedError

    @classmethod
    def _normalized(cls, values: Json) -> Json:
        if isinstance(values.get("stop"), str):
            values["stop"] = [values["stop"]]
        if "max_completion_tokens" in values:
            values["max_tokens"] = values.pop("max_completion_tokens")
        return super()._normalized(values)


class ChatRequest(GenerationRequest, Conversation):
    _unsupported = UNSUPPORTED | {"echo": False, "add_special_tokens": False}

    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class CompletionRequest(GenerationRequest):
    _unsupported = UNSUPPORTED | {
        "tools": [],
        "tool_choice": "none",
        "top_logprobs": 0,
        "add_special_tokens": True,
    }

    prompt: Items[str | Items[Token]] = Field(min_length=1, max_length=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs

    @classmethod
    def _normalized(cls, values: Json) -> Json:
        prompt = values.get("prompt")
        is_token_ids = isinstance(prompt, list) and prompt and type(prompt[0]) is int
        if isinstance(prompt, str) or is_token_ids:
            values["prompt"] = [prompt]
        if values.get("logprobs") is False:
            del values["logprobs"]
        values.pop("parallel_tool_calls", None)
        return super()._normalized(values)


class TokenizeRequest(Body, Conversation):
    _unsupported = UNSUPPORTED | {"response_format": None}

    messages: Items[ChatMessage] = Field([])
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: Items[Token]
