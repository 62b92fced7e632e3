"""The request fields that every generation route shares: sampling, stopping and constraints."""

import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import Field, field_validator, model_validator

from app.api.bodies import (
    Body,
    Count,
    Strings,
    TextPart,
    TokenIds,
    TokenLimit,
    Unsupported,
    token_limit,
)
from app.config.sampling import SamplingFields
from app.core.errors import InvalidRequestError
from app.core.requests import JsonSchema, OutputFormat
from app.core.sampling import Stopping

MAX_TOP_LOGPROBS = 100
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

_USE_CONSTRAINT = Unsupported("Use 'response_format', 'json_schema', 'grammar' or 'regex'.")
_ONLY_ZERO = Unsupported(harmless=(0,))
_ONLY_FALSE = Unsupported(harmless=(False,))
_USE_COMPLETION = Unsupported("Use /completion.", harmless=(False,))
# Other servers' names for our fields, each with the value that leaves ours to decide.
_OTHER_NAMES = {
    "n_predict": ("max_tokens", -1),
    "n_cmpl": ("n", 1),
    "mirostat_mode": ("mirostat", 0),
}
# llama-server's other spellings, and its letters, as in "kpt".
_SAMPLER_NAMES = {
    "e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "f": "tfs_z", "y": "typ_p",
    "p": "top_p", "m": "min_p", "x": "xtc", "t": "temperature", "a": "adaptive_p",
    "nucleus": "top_p", "temp": "temperature", "typical_p": "typ_p", "typical": "typ_p",
    "typ": "typ_p", "tfs": "tfs_z",
}  # fmt: skip
_NUMBER = re.compile(r"-?[0-9]+")
_BiasedText = Annotated[str, Field(max_length=1024)]


class StreamOptions(Body):
    """How a stream reports usage."""

    include_usage: bool = Field(default=False, description="End with a chunk that has `usage`.")
    continuous_usage_stats: bool = Field(
        default=False, description="Put running usage on every chunk."
    )


class NamedSchema(Body):
    """A JSON schema that the reply must follow."""

    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = Field(None, description="Refuse a keyword that cannot be enforced.")


class ResponseFormat(Body):
    """Whether the reply is free text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(
        None, alias="schema", description="llama-server's place for the schema."
    )

    def wanted_schema(self) -> JsonSchema | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if schema is None and self.type == "json_schema":
            raise InvalidRequestError(
                "'response_format' of type json_schema needs 'json_schema.schema'.",
                param="response_format.json_schema",
            )
        return {"type": "object"} if schema is None else schema


class Prediction(Body):
    """Text that the reply is expected to repeat, such as a file to edit. It only saves time."""

    type: Literal["content"] = "content"
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class GenerationFields(Body, SamplingFields):
    """The base of each dialect's body. A dialect adds its own spellings by overriding the hooks."""

    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        "best_of": Unsupported("Use 'n' with 'logprobs', and choose.", harmless=(1,)),
        "t_max_predict_ms": Unsupported("Use 'max_duration_secs'.", harmless=(-1, 0)),
        "n_probs": Unsupported("Use 'logprobs'.", harmless=(0,)),
        "prompt_logprobs": Unsupported("Use 'echo' with 'logprobs' on /v1/completions."),
        "lora": Unsupported("Ask for the model 'NAME:ADAPTER'.", harmless=([],)),
        "guided_json": _USE_CONSTRAINT,
        "guided_regex": _USE_CONSTRAINT,
        "guided_choice": _USE_CONSTRAINT,
        "guided_grammar": _USE_CONSTRAINT,
        "structured_outputs": _USE_CONSTRAINT,
        "grammar_lazy": _ONLY_FALSE,
        "allowed_token_ids": _USE_CONSTRAINT,
        "bad_words": Unsupported("Use 'logit_bias'.", harmless=([],)),
        "truncate_prompt_tokens": Unsupported("Shorten the prompt."),
        "use_beam_search": _ONLY_FALSE,
        "include_stop_str_in_output": _ONLY_FALSE,
        "skip_special_tokens": Unsupported(harmless=(True,)),
        "dynatemp_range": _ONLY_ZERO,
        "top_a": _ONLY_ZERO,
        "n_discard": _ONLY_ZERO,
        "min_keep": Unsupported(harmless=(0, 1)),
        "length_penalty": Unsupported(harmless=(1,)),
        "post_sampling_probs": _USE_COMPLETION,
        "return_tokens": _USE_COMPLETION,
        "return_token_ids": _ONLY_FALSE,
        "return_tokens_as_token_ids": _ONLY_FALSE,
    }

    model: str | None = Field(None, description="An id or alias. Leave it out for the default.")
    stream: bool = Field(False, description="Send the reply as server-sent events.")
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, description="Choices. They share one prefill, which usage counts once.")
    n_cmpl: int | None = Field(None, ge=1, description="llama-server's `n`.")
    mirostat_mode: Literal[0, 1, 2] | None = Field(None, description="Another `mirostat`.")
    logit_bias: dict[_BiasedText | Count, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, fail_fast=True, description="A token id or a text, and its bias; -100 is a ban."
    )
    logit_bias_type: Literal["input_ids", "tokens"] | None = Field(
        None, description="With `tokens`, even a key that is a number is text."
    )

    max_tokens: TokenLimit | None = Field(None, description="-1 sets no limit.")
    max_completion_tokens: TokenLimit | None = Field(None, description="Overrides `max_tokens`.")
    n_predict: TokenLimit | None = Field(None, description="llama-server's `max_tokens`.")
    min_tokens: Count = Field(0, description="The reply cannot end before this many tokens.")
    stop: str | Strings = Field([], description="Texts that end the reply, and are not sent.")
    stop_token_ids: TokenIds = Field([], description="Tokens that end the reply.")
    ignore_eos: bool = Field(False, description="Never sample an end token.")
    max_duration_secs: float | None = Field(None, gt=0, description="It leaves out any load.")
    context_shift: bool = Field(False, description="Drop the older half of a full context.")
    n_keep: int = Field(0, ge=-1, lt=2**31, description="Tokens a shift keeps; -1 is the prompt.")
    min_chunk_tokens: int = Field(1, ge=1, description="The fewest tokens in a streamed chunk.")

    response_format: ResponseFormat | None = Field(None, description="Send one constraint at most.")
    json_schema: dict[str, Any] | None = Field(None, description="A bare schema for the reply.")
    grammar: str = Field("", description="A GBNF grammar.")
    grammar_root: str = Field("root", description="The rule that `grammar` starts from.")
    regex: str = Field("", description="A pattern that the whole reply matches.")

    prediction: Prediction | None = Field(None, description="What the reply will mostly repeat.")
    cache_salt: str = Field("", max_length=1024, description="Only equal salts share prefixes.")
    # `routing.py` reads it, for every route.
    service_tier: str = Field("auto", description="`flex` gets only what other requests leave.")
    cache_prompt: bool = Field(True, description="False prefills the whole prompt again.")
    profile: bool = Field(False, description="Add a full `profile` to the reply.")

    @model_validator(mode="before")
    @classmethod
    def _read_other_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for theirs, (ours, neutral) in _OTHER_NAMES.items():
            value = data.get(theirs)
            if value is not None and (value != neutral or data.get(ours) is None):
                data[ours] = value
        if isinstance(data.get("samplers"), str | list):
            data["samplers"] = _read_samplers(data["samplers"], data.get("adaptive_target"))
        return data

    @field_validator("dry_sequence_breakers", mode="before")
    @classmethod
    def _read_list_in_text(cls, breakers: Any) -> Any:
        """SillyTavern sends the text of its input box, which holds JSON."""
        if isinstance(breakers, str):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(breakers or "[]", type=list[str])
        return breakers

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_pairs(cls, biases: Any) -> Any:
        """llama-server also takes a list of pairs, and false for a ban."""
        if isinstance(biases, list):
            with suppress(TypeError, ValueError):
                biases = dict(biases)
        if not isinstance(biases, dict):
            return biases
        return {token: -100 if bias is False else bias for token, bias in biases.items()}

    def generation(self) -> dict[str, Any]:
        """Keyword arguments of `GenerationRequest`."""
        by_id, by_text = self._biases()
        return {
            "model": self.model or None,
            "n": self.n,
            "sampling": {**self.chosen_sampling(), "logit_bias": by_id},
            "text_bias": by_text,
            "stopping": self._stopping(),
            "output_format": self._output_format(),
            "prediction": self.prediction.text if self.prediction else "",
            "cache_salt": self.cache_salt if self.cache_prompt else uuid.uuid4().hex,
            "min_chunk_tokens": self.min_chunk_tokens,
            "profile": self.profile,
        }

    def _biases(self) -> tuple[dict[int, float], dict[str, float]]:
        by_id, by_text = {}, {}
        for key, bias in self.logit_bias.items():
            is_number = isinstance(key, int) or _NUMBER.fullmatch(key)
            if is_number and self.logit_bias_type != "tokens" and 0 <= int(key) < 2**31:
                by_id[int(key)] = bias
            elif self.logit_bias_type == "tokens" or not (is_number or self.logit_bias_type):
                by_text[str(key)] = bias
            else:
                message = "'logit_bias' has a key that is no token id."
                raise InvalidRequestError(message, param="logit_bias")
        return by_id, by_text

    def _stopping(self) -> Stopping:
        if self.n_keep and not self.context_shift:
            raise InvalidRequestError("'n_keep' needs 'context_shift': true.", param="n_keep")
        return Stopping(
            max_tokens=token_limit(self._max_tokens()),
            min_tokens=self.min_tokens,
            strings=tuple(filter(None, self._stop_strings())),
            token_ids=tuple(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            max_seconds=self.max_duration_secs,
            shift_keep=self.n_keep if self.context_shift else None,
        )

    def _max_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def _stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def _formats(self) -> list[OutputFormat]:
        formats = []
        if self.response_format and (schema := self.response_format.wanted_schema()) is not None:
            named = self.response_format.json_schema
            strict = named.strict if named else None
            formats.append(OutputFormat("json_schema", schema, "response_format", strict=strict))
        if self.json_schema is not None:
            formats.append(OutputFormat("json_schema", self.json_schema, "json_schema"))
        if self.grammar:
            formats.append(OutputFormat("gbnf", self.grammar, "grammar", self.grammar_root))
        elif self.grammar_root != "root":
            raise InvalidRequestError("'grammar_root' needs a 'grammar'.", param="grammar_root")
        if self.regex:
            formats.append(OutputFormat("regex", self.regex, "regex"))
        return formats

    def _output_format(self) -> OutputFormat | None:
        formats = self._formats()
        if len(formats) > 1:
            names = " and ".join(f"'{each.param}'" for each in formats)
            raise InvalidRequestError(
                f"{names} each constrain the reply. Send only one.", param=formats[-1].param
            )
        return formats[0] if formats else None


def _read_samplers(samplers: str | list[Any], adaptive_target: Any) -> list[Any]:
    spelt = (str(each).replace("-", "_") for each in samplers)
    names = [_SAMPLER_NAMES.get(each, each) for each in spelt]
    # It does nothing unless it has a target, so clients list it always.
    if "adaptive_p" in names and isinstance(adaptive_target, int | float) and adaptive_target >= 0:
        raise InvalidRequestError(
            "The sampler 'adaptive_p' is not supported. Send a negative 'adaptive_target'.",
            param="adaptive_target",
            code="unsupported_parameter",
        )
    return [name for name in names if name != "adaptive_p"]
