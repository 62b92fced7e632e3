from app.api.openai.completions import CompletionLogprobsWriter
from app.core.events import Candidate, TokenLogprob
from app.core.replies import Echo


def scored(piece, logprob=-1.0, top=()):
    return TokenLogprob(Candidate(0, piece, logprob), list(top))


def test_a_token_spelt_like_a_likelier_one_does_not_replace_it():
    best, twin = Candidate(1, b"a", -0.1), Candidate(2, b"a", -3.0)
    described = CompletionLogprobsWriter().describe([TokenLogprob(twin, [best, twin])], None)
    assert (described["token_logprobs"], described["top_logprobs"]) == ([-3.0], [{"a": -0.1}])


def test_offsets_index_the_text_although_the_tokens_begin_with_bos():
    echo = Echo(
        0, "Rain falls", [b"<s>", b" Rain", b" falls"], [scored(b" Rain"), scored(b" falls")]
    )
    described = CompletionLogprobsWriter().describe([scored(b" on")], echo)
    assert described["text_offset"] == [0, 0, 4, 10]
    assert described["token_logprobs"] == [None, -1.0, -1.0, -1.0]
