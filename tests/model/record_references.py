"""Records what transformers computes in f32, so that the parity tests need no PyTorch.

Run it after changing tests/tiny.py, in an environment with torch and transformers:

    PYTHONPATH=tests python tests/model/record_references.py [NAME...]
"""

import json
import sys
import tempfile

import torch
import transformers

import parity
import tiny

TRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALTERNATIVES = 3
CONTINUATION = 24
QUESTION = (
    "A lighthouse keeper writes down the weather every hour: the wind, the height of the waves, and how far "
    "she can see. One night in 1907 the lamp fails at 3:15, and she keeps the ships off the rocks with a "
    "hand bell until sunrise. Her log for that night has only four words. Tell the story of that night in "
    "plain language, and end with the four words."
)


def record(folder, prompt):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report

    def logprobs(tokens):
        with torch.no_grad():
            return model(torch.tensor([tokens]), use_cache=False).logits[0].double().log_softmax(-1)

    tokens = list(prompt)
    for _ in range(CONTINUATION):
        tokens.append(int(logprobs(tokens)[-1].argmax()))
    scores = []
    for token, row in zip(tokens[1:], logprobs(tokens[:-1]), strict=True):
        others = [other for other in row.topk(ALTERNATIVES).indices.tolist() if other != token]
        scores.append([[candidate, round(float(row[candidate]), 6)] for candidate in [token, *others]])
    return {
        "recorded_with": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "prompt": prompt,
        "continuation": tokens[len(prompt) :],
        "scores": scores,
    }


def record_tiny(name):
    # Strides through the whole vocabulary, so that every rank's rows of the embedding are used.
    vocabulary = tiny.FAMILIES[name].config["vocab_size"]
    with tempfile.TemporaryDirectory() as folder:
        return record(tiny.write(folder, name), [(37 * i + 11) % vocabulary for i in range(117)])


def record_trained():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TRAINED_MODEL)
    chat = [{"role": "user", "content": QUESTION}]
    encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    return record(TRAINED_MODEL, encoded["input_ids"])


def main():
    parity.REFERENCES.mkdir(exist_ok=True)
    for name in sys.argv[1:] or [*tiny.FAMILIES, parity.TRAINED]:
        recorded = record_trained() if name == parity.TRAINED else record_tiny(name)
        (parity.REFERENCES / f"{name}.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
