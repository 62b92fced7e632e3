"""A reply's token counts in OpenAI's shapes, which classifying and reranking borrow."""

from typing import NotRequired

from typing_extensions import TypedDict

from app.core.events import Usage


class PromptTokensDetails(TypedDict):
    """How many of the prompt's tokens came from the prefix cache."""

    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    """How many of the generated tokens were reasoning, and how much of a prediction came true.

    Predicted tokens are accepted if the reply has them in runs of three or more. Rejected ones are
    not counted as completion tokens.
    """

    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class TokenUsage(TypedDict):
    """The tokens that a request used."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]
    completion_tokens_details: NotRequired[CompletionTokensDetails]


def token_usage(usage: Usage, reasoning_tokens: int = 0) -> TokenUsage:
    return {
        **token_counts(usage.prompt_tokens, usage.generated_tokens),
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        },
    }


def token_counts(prompt: int, generated: int) -> TokenUsage:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
    }


class InputUsage(TypedDict):
    """The number of tokens in the input."""

    prompt_tokens: int
    total_tokens: int


def input_usage(tokens: int) -> InputUsage:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
