"""Compares a daemon's log-probabilities with those that transformers recorded in tests/model/references."""

import json
import pathlib
import statistics

REFERENCES = pathlib.Path(__file__).parent / "model" / "references"
TRAINED = "smollm2"  # the other names are tiny.FAMILIES and tiny_kinds.KINDS

# In nats, for a backend with f32 activations. docs/models.md gives the reasons and the measured errors.
TOLERANCE = 2e-4


def reference(name):
    """`prompt` and its greedy `continuation` are token ids. For each of them but the very first, `scores` has
    [id, log-probability] pairs: the token itself, then the likeliest others."""
    return json.loads((REFERENCES / f"{name}.json").read_text())


def _token_id(label):
    return int(label.removeprefix("token_id:"))


def complete(client, prompt, max_tokens, **parameters):
    """The ids of the prompt and of what follows it, and {id: log-probability} for each one but the first.
    With echo=False, only those that follow the prompt are scored."""
    request = {"temperature": 0, "ignore_eos": True, "echo": True, "logprobs": 20} | parameters
    answer = client.post(
        "/v1/completions", prompt=prompt, max_tokens=max_tokens, return_tokens_as_token_ids=True, **request
    )
    logprobs = answer["choices"][0]["logprobs"]
    listed = [_token_id(label) for label in logprobs["tokens"]]
    rows = list(zip(listed, logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True))
    tokens, rows = (listed, rows[1:]) if request["echo"] else (prompt + listed, rows)
    assert tokens[: len(prompt)] == prompt and len(tokens) == len(prompt) + max_tokens
    return tokens, [{_token_id(k): v for k, v in top.items()} | {token: own} for token, own, top in rows]


def errors(expected, tokens, scores):
    """Yields the difference for each recorded score, up to the first token at which the texts part."""
    for token, pairs, seen in zip(tokens[1:], expected["scores"], scores, strict=True):
        # A token that is not listed is at most as likely as the last alternative that is.
        ceiling = sorted(seen.values(), reverse=True)[:20][-1]
        for candidate, logprob in pairs:
            yield abs(seen[candidate] - logprob) if candidate in seen else max(logprob - ceiling, 0)
        if token != pairs[0][0]:
            return


def summary(found, has_experts):
    """The mean and the largest of errors made in 16 bits. Rounding now and then sends a token to another
    expert, and one such token can outweigh all the rest, so with experts only the lower 95% count."""
    counted = sorted(found)[: len(found) * 95 // 100] if has_experts else found
    return {"mean": round(statistics.fmean(counted), 6), "largest": round(max(counted), 6)}


def compare(client, name):
    """The largest error in nats over prefill and decode, and whether the greedy continuation is the same."""
    expected = reference(name)
    tokens, scores = complete(client, expected["prompt"], len(expected["continuation"]))
    return max(errors(expected, tokens, scores)), tokens == expected["prompt"] + expected["continuation"]


def largest_error(client, name):
    return compare(client, name)[0]
