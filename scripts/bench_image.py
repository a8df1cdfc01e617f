#!/usr/bin/env python3
"""Measures how long a 1920x1080 screenshot takes to decode and encode, with Qwen3.8-27B's shape in FP8.

That is the time to the first token after the picture, less that after as many tokens of text. It includes
sending and parsing the request. Needs Pillow. Missing folders are written into --folder.
"""

import argparse
import base64
import io
import json
import pathlib
import random
import statistics
import time
import urllib.request
from typing import Any

from PIL import Image, ImageDraw

import checkpoint_layout as layout
import make_checkpoint
import serving

ROOT = pathlib.Path(__file__).resolve().parent.parent
SHAPE, ROUNDS = "qwen3.5-27b-fp8", 7
VISION: layout.Config = {
    "depth": 27,
    "hidden_size": 1152,
    "num_heads": 16,
    "intermediate_size": 4304,
    "patch_size": 16,
    "num_position_embeddings": 2304,
    "out_hidden_size": 5120,
}
WORDS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")


def with_tower(model: pathlib.Path, folder: pathlib.Path) -> pathlib.Path:
    config = make_checkpoint.SHAPES[SHAPE] | {"vision_config": VISION}
    make_checkpoint.extend(model, folder, config, layout.qwen_tower(VISION))
    tokenizer = make_checkpoint.tokenizer(layout.text_config(config)["vocab_size"], *WORDS)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def screenshot(number: int) -> bytes:
    """An editor full of code. Each differs, or the prefix cache would have it."""
    image = Image.new("RGB", (1920, 1080), "#1e1e1e")
    for line, text in enumerate(pathlib.Path(__file__).read_text().splitlines()[number : number + 60]):
        ImageDraw.Draw(image).text((20, 18 * line), text * 3, fill=(220, 160 + line, 120), font_size=15)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def first_token(url: str, **fields: Any) -> tuple[float, int]:
    """The seconds that it took, and the prompt's tokens."""
    request = urllib.request.Request(url, json.dumps(fields | {"max_tokens": 1}).encode())
    start = time.monotonic()
    with urllib.request.urlopen(request) as response:
        return time.monotonic() - start, json.load(response)["usage"]["prompt_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=pathlib.Path, default=ROOT / "build" / "checkpoints")
    parser.add_argument("--tpd", type=pathlib.Path, default=ROOT / "build" / "tpd")
    arguments = parser.parse_args()
    plain = make_checkpoint.write(arguments.folder / SHAPE, SHAPE)
    model = with_tower(plain, arguments.folder / "qwen3.5-27b-tower")
    pictures, texts = [], []
    with serving.serve(arguments.tpd, model=model, devices="cuda:0", images="true") as daemon:
        for number in range(ROUNDS):
            file = screenshot(number)
            url = "data:image/png;base64," + base64.b64encode(file).decode()
            message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
            seconds, tokens = first_token(f"{daemon.url}/v1/chat/completions", messages=[message])
            pictures.append(seconds)
            prompt = random.Random(number).choices(range(256), k=tokens)
            texts.append(first_token(f"{daemon.url}/v1/completions", prompt=prompt)[0])
    picture, text = (statistics.median(times) * 1e3 for times in (pictures, texts))
    print(
        f"a PNG of {len(file) >> 10} KiB and {tokens} tokens: {picture - text:.0f} ms; "
        f"the first token came after {picture:.0f} ms, and for text after {text:.0f} ms"
    )


if __name__ == "__main__":
    main()
