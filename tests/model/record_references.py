"""Records what transformers computes in f32, so that the parity tests need no PyTorch.

Run it after changing a tiny checkpoint, with torch, transformers and the libraries that packers.py names:

    PYTHONPATH=tests:scripts python tests/model/record_references.py [NAME...]
"""

import itertools
import json
import random
import sys
import tempfile

import packers
import torch
import transformers

import parity
import tiny
import tiny_kinds
import tiny_quantised

TRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALTERNATIVES = 3
CONTINUATION = 24
LONG_PROMPT = 203  # over three of the chunks in which recurrent layers take a prompt
YARDSTICK_TEXTS = 8
QUESTION = (
    "A lighthouse keeper writes down the weather every hour: the wind, the height of the waves, and how far "
    "she can see. One night in 1907 the lamp fails at 3:15, and she keeps the ships off the rocks with a "
    "hand bell until sunrise. Her log for that night has only four words. Tell the story of that night in "
    "plain language, and end with the four words."
)


def load(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    only_sees = config.model_type == "mistral3"  # it has no class without its tower, which is left at random
    loader = transformers.AutoModelForImageTextToText if only_sees else transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    missing = [key for key in report["missing_keys"] if "vision_tower" not in key and "projector" not in key]
    assert not missing and not report["unexpected_keys"], report
    # Gemma's scale is rounded to the weights' type, and here they are wider than they were stored.
    if (scale := getattr(model.get_input_embeddings(), "embed_scale", None)) is not None:
        scale.copy_(scale.to(config.get_text_config().dtype))
    return model


@torch.no_grad()
def logprobs(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].double().log_softmax(-1)


def scored(model, tokens):
    """For each token but the first, (id, log-probability) of itself and of the likeliest others."""
    for token, row in zip(tokens[1:], logprobs(model, tokens[:-1]), strict=True):
        others = [other for other in row.topk(ALTERNATIVES).indices.tolist() if other != token]
        yield [(candidate, round(float(row[candidate]), 6)) for candidate in [token, *others]]


def record(model, prompt):
    tokens = list(prompt)
    for _ in range(CONTINUATION):
        tokens.append(int(logprobs(model, tokens)[-1].argmax()))
    return {
        "recorded_with": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "prompt": prompt,
        "continuation": tokens[len(prompt) :],
        "scores": list(scored(model, tokens)),
    }


def strides(vocabulary, length, start=11):
    """Goes through the whole vocabulary, so that every rank's rows of the embedding are used."""
    return [(37 * i + start) % vocabulary for i in range(length)]


def record_tiny(name):
    with tempfile.TemporaryDirectory() as folder:
        model = load(tiny.write(folder, name))
        return record(model, strides(model.config.vocab_size, 117))


def narrowest_choice(model, recorded):
    """The least lead of a chosen expert over one that is not, or of a greedy token over the next."""
    leads = [pairs[0][1] - pairs[1][1] for pairs in recorded["scores"][-CONTINUATION:]]

    def watch(router, _, outputs):
        scores = outputs[0].log() if "Gemma" in type(router).__name__ else outputs[0]
        ranked, chosen = scores.sort(descending=True).values, outputs[2].shape[-1]
        leads.append(float((ranked[:, chosen - 1] - ranked[:, chosen]).min()))

    routers = [module for name, module in model.named_modules() if name.endswith(("mlp.gate", "router"))]
    hooks = [router.register_forward_hook(watch) for router in routers]
    logprobs(model, recorded["prompt"] + recorded["continuation"])
    for hook in hooks:
        hook.remove()
    return min(leads)


def record_without_ties(model):
    """Tries prompts until rounding in f32 can change no choice."""
    for start in itertools.count(11):
        recorded = record(model, strides(model.config.get_text_config().vocab_size, LONG_PROMPT, start))
        if narrowest_choice(model, recorded) > 5 * parity.TOLERANCE:
            return recorded


def narrow_errors(exact, narrow, recorded):
    """The errors of transformers in 16 bits. Other texts join the recorded one, because with experts the
    errors of one text are largely luck."""
    text, errors = recorded["prompt"] + recorded["continuation"], []
    others = [random.Random(seed).sample(text, len(text)) for seed in range(YARDSTICK_TEXTS - 1)]
    for tokens in [text, *others]:
        for pairs, row in zip(scored(exact, tokens), logprobs(narrow, tokens[:-1]), strict=True):
            errors += [abs(float(row[candidate]) - logprob) for candidate, logprob in pairs]
    return errors


def write_unpacked(folder, name):
    """Writes the f32 weights that the format's library reads from its own packing, and returns the digest of
    that packing."""
    config, dtype = dict(tiny_kinds.KINDS[name]), tiny_kinds.float_type(name)
    del config["quantization_config"]

    def pack(settings, matrix):
        parts = packers.pack(settings, matrix, getattr(torch, dtype))
        return {word: packers.typed(part) for word, part in parts.items()}

    def pack_and_unpack(settings, matrix):
        weight = packers.unpack(settings, packers.pack(settings, matrix, getattr(torch, dtype)))
        assert weight.dtype == torch.float32
        return {"weight": packers.typed(weight)}

    tiny.write_folder(folder, config, tiny_kinds.weights(name, pack_and_unpack), dtype)
    return tiny_quantised.digest(tiny_kinds.weights(name, pack), dtype)


def record_kind(name):
    with tempfile.TemporaryDirectory() as folder:
        if name in tiny_kinds.QUANTISED:
            packing = {"digest": write_unpacked(folder, name), "packed_with": packers.VERSIONS}
        else:
            packing = {}
            tiny_kinds.write(folder, name)
        exact, narrow = load(folder), load(folder, getattr(torch, tiny_kinds.float_type(name)))
        recorded = record_without_ties(exact)
        yardstick = parity.summary(narrow_errors(exact, narrow, recorded), tiny_kinds.has_experts(name))
        return recorded | packing | {"yardstick": yardstick}


def record_trained():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TRAINED_MODEL)
    chat = [{"role": "user", "content": QUESTION}]
    encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    return record(load(TRAINED_MODEL), encoded["input_ids"])


def main():
    parity.REFERENCES.mkdir(exist_ok=True)
    recorders = dict.fromkeys(tiny.FAMILIES, record_tiny) | dict.fromkeys(tiny_kinds.KINDS, record_kind)
    for name in sys.argv[1:] or [*recorders, parity.TRAINED]:
        recorded = record_trained() if name == parity.TRAINED else recorders[name](name)
        (parity.REFERENCES / f"{name}.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
