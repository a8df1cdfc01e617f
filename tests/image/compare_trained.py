"""Compares the daemon with transformers on SmolVLM's trained weights. Needs what record_towers.py does.

    PYTHONPATH=tests:scripts python tests/image/compare_trained.py PICTURE...

Each picture is asked about in all its tiles, which takes both sides a minute or more of one core.
"""

import pathlib
import subprocess
import sys
import tempfile

import record_towers
import transformers
from PIL import Image, ImageOps

import harness
import pictures
import tiny_towers

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture in one sentence."
ANSWER_TOKENS = 16


def main():
    folder = subprocess.check_output([harness.TPD, "pull", MODEL], text=True).strip()
    processor, model = transformers.AutoProcessor.from_pretrained(folder), record_towers.load(folder)
    with (
        tempfile.TemporaryDirectory() as state,
        harness.Daemon(pathlib.Path(state), folder, cpu_threads=1) as daemon,
    ):
        for path in map(pathlib.Path, sys.argv[1:]):
            inputs = record_towers.inputs_for(
                processor, [ImageOps.exif_transpose(Image.open(path)), QUESTION]
            )
            expected = record_towers.record(model, inputs, ANSWER_TOKENS)
            chat = [pictures.user(path.read_bytes(), QUESTION)]
            list(daemon.stream("/v1/chat/completions", messages=chat, max_tokens=1))  # it has keep-alives
            errors, is_same = tiny_towers.errors(daemon, expected, chat)
            print(f"{path.name}: {len(expected['prompt'])} tokens, largest error {max(errors):.1e} nats")
            print(
                "  both:" if is_same else "  only transformers:", processor.decode(expected["continuation"])
            )


if __name__ == "__main__":
    main()
