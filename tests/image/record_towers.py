"""Records what transformers makes of images, so that the tests need no PyTorch.

Run it after changing tiny_towers.py, with torch, torchvision, Pillow and transformers:

    PYTHONPATH=tests:scripts python tests/image/record_towers.py
"""

import hashlib
import json
import tempfile

import PIL.Image
import torch
import transformers

import parity
import pictures
import tiny_towers

CONTINUATION = 12
ALTERNATIVES = 5
RECORDED_WITH = f"transformers {transformers.__version__}, torch {torch.__version__}"
SIZES = [(1920, 1080), (511, 513), (48, 80), (3000, 40), (5, 7)]
TOO_LARGE = {"qwen3_5": [(3024, 1964)]}  # the others scale every image
IMAGE_PROCESSORS = {
    "qwen3_5": transformers.Qwen2VLImageProcessor,
    "gemma4": transformers.Gemma4ImageProcessor,
    "idefics3": transformers.Idefics3ImageProcessor,
}
# As the published models have them, but for Qwen's bound, which is tpd's default.
PUBLISHED = {
    "qwen3_5": {"patch_size": 16, "size": {"shortest_edge": 1 << 16, "longest_edge": 4096 * 1024}},
    "gemma4": {},
    "idefics3": {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
}


def tiny_processor(folder, name):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    images = IMAGE_PROCESSORS[name](**tiny_towers.PROCESSORS[name])
    template = (folder / "chat_template.jinja").read_text()
    if name == "idefics3":
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=9, chat_template=template)
    if name == "qwen3_5":
        videos = transformers.Qwen3VLVideoProcessor()
        return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template)
    words = dict(zip(["image_token", "boi_token", "eoi_token"], tiny_towers.WORDS[name], strict=True))
    words |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<|endoftext|>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=f"{folder}/tokenizer.json", extra_special_tokens=words
    )
    sounds, videos = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    return transformers.Gemma4Processor(sounds, images, tokenizer, videos, chat_template=template)


def load(folder, dtype=torch.float32):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    if (scale := getattr(model.get_input_embeddings(), "embed_scale", None)) is not None:
        scale.copy_(scale.to(torch.bfloat16))  # as in record_references.py
    return model


def inputs_for(processor, parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    return processor(
        text=[text], images=[images], add_special_tokens=False, padding=False, return_tensors="pt"
    )


@torch.no_grad()
def generate(model, inputs, count, forced=None):
    """The greedy tokens, or the forced ones, and the log-probabilities from which each was drawn."""
    start = inputs["input_ids"].shape[1]
    allowed = forced and (lambda _, so_far: [forced[len(so_far) - start]])
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=1 << 30,
        pad_token_id=0,
        prefix_allowed_tokens_fn=allowed,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[0, start:].tolist(), torch.cat(output.logits).double().log_softmax(-1)


def record(model, inputs, count=CONTINUATION):
    tokens, rows = generate(model, inputs, count)
    scores = [[(i, round(float(row[i]), 6)) for i in row.topk(ALTERNATIVES).indices.tolist()] for row in rows]
    prompt = inputs["input_ids"][0].tolist()
    return {"recorded_with": RECORDED_WITH, "prompt": prompt, "continuation": tokens, "scores": scores}


def record_tiny(name):
    with tempfile.TemporaryDirectory() as folder:
        written = tiny_towers.write(folder, name)
        parts = [p if isinstance(p, str) else PIL.Image.fromarray(p) for p in tiny_towers.QUESTION]
        inputs = inputs_for(tiny_processor(written, name), parts)
        recorded = record(load(written), inputs)
        _, rows = generate(load(written, torch.bfloat16), inputs, CONTINUATION, recorded["continuation"])
    pairs = zip(rows, recorded["scores"], strict=True)
    errors = [abs(float(row[i]) - exact) for row, scores in pairs for i, exact in scores]
    return recorded | {"yardstick": parity.summary(errors, False)}


def tiles_of(name, pixels):
    """[tiles][height][width][3], from the order in which the processor gives them."""
    processor = IMAGE_PROCESSORS[name](**PUBLISHED[name], do_rescale=False, do_normalize=False)
    made = processor(PIL.Image.fromarray(pixels), return_tensors="pt")
    values = made["pixel_values"]
    if name == "idefics3":
        return values[0].permute(0, 2, 3, 1)
    if name == "gemma4":
        across, down = (made["image_position_ids"][0].max(0).values + 1).tolist()
        patches = values[0, : across * down].reshape(down, across, 16, 16, 3).permute(0, 2, 1, 3, 4)
    else:
        _, down, across = made["image_grid_thw"][0].tolist()
        patches = values.reshape(down // 2, across // 2, 2, 2, 3, 2, 16, 16)[..., 0, :, :]
        patches = patches.permute(0, 2, 5, 1, 3, 6, 4)
    return patches.reshape(1, down * 16, across * 16, 3)


def record_tiles():
    cases = []
    for name in PUBLISHED:
        for size in TOO_LARGE.get(name, []) + SIZES:
            tiles = tiles_of(name, pictures.pattern(*size)).to(torch.uint8).contiguous()
            digest = hashlib.sha256(tiles.numpy().tobytes()).hexdigest()[:16]
            cases.append({"family": name, "size": size, "shape": list(tiles.shape[:3]), "digest": digest})
    return {"recorded_with": RECORDED_WITH, "cases": cases}


def main():
    recorded = {f"{name}_sees": record_tiny(name) for name in tiny_towers.CONFIGS} | {"tiles": record_tiles()}
    for name, value in recorded.items():
        (parity.REFERENCES / f"{name}.json").write_text(json.dumps(value, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
