"""Measures the daemon's processor time and peak memory for images, usual ones and those at the limits.

    PYTHONPATH=tests:scripts python tests/image/measure_images.py

The model has Qwen3.5's sizes for images, but so small a tower that the figures are those of reading them.
"""

import concurrent.futures
import io
import json
import os
import pathlib
import re
import tempfile

import numpy as np
from PIL import Image, ImageDraw

import pictures
import tiny
import tiny_towers
from harness import Daemon, Wire

LARGEST = (8192, 8192)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def screenshot():
    image = Image.new("RGB", (1920, 1080), "#1e1e1e")
    for line, text in enumerate(pathlib.Path(__file__).read_text().splitlines()[:60]):
        ImageDraw.Draw(image).text((20, 18 * line), text * 3, fill=(220, 160 + line, 120), font_size=15)
    return image


def distinct(file, count):
    """Files that differ only after their end, so that none is remembered as verified."""
    return [file + os.urandom(8) for _ in range(count)]


def cases():
    """A name, and the files of each of some simultaneous requests."""
    screen, turned = saved(screenshot(), "PNG"), Image.Exif()
    turned[0x0112] = 6
    large = Image.fromarray(np.tile(pictures.pattern(8192, 1, channels=4), (8192, 1, 1)))
    progressive = saved(large.convert("CMYK"), "JPEG", progressive=True, quality=20, exif=turned)
    yield "10 new screenshots", [distinct(screen, 10)]
    yield "60 screenshots, one of them new", [[screen] * 60]
    yield "largest PNG, with alpha, turned", [[saved(large, "PNG", exif=turned, compress_level=1)]]
    yield "largest WebP, lossless", [[saved(large, "WEBP", lossless=True, method=0, quality=0)]]
    yield "largest JPEG, progressive CMYK", [[progressive]]
    yield "3 requests with that JPEG", [[file] for file in distinct(progressive, 3)]
    yield "most pixels in a request", [distinct(saved(Image.new("1", LARGEST), "PNG"), 16)]


def write_model(folder):
    tensors = tiny_towers.weights("qwen3_5")
    tensors["model.visual.patch_embed.proj.weight"] = tiny.noise("patches", 144, 3, 2, 16, 16)
    tiny_towers.write(folder, "qwen3_5", tensors, max_position_embeddings=262144)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["patch_size"] = 16
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").unlink()
    return folder


def usage(pid):
    """Seconds of processor time, and the peak of resident memory in MiB."""
    ticks = pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    peak = re.search(r"VmHWM:\s+(\d+)", pathlib.Path(f"/proc/{pid}/status").read_text())[1]
    return np.array([sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(peak) / 1024])


def measure(daemon, requests):
    def send(files):
        """It is refused once its images are read and cut into tiles, so the engine adds nothing."""
        body = {"messages": [pictures.user(*files)], "max_tokens": 262144}
        with Wire(daemon.port) as wire:
            wire.socket.settimeout(None)
            status, _, answer = wire.ask("POST", "/v1/chat/completions", body)
        assert status == 400 and "in the prompt" in answer["error"]["message"], answer

    before = usage(daemon.process.pid)
    with concurrent.futures.ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(send, requests))
    return usage(daemon.process.pid) - before


def main():
    with tempfile.TemporaryDirectory() as name:
        model = write_model(pathlib.Path(name) / "model")
        for case, requests in cases():
            with Daemon(pathlib.Path(name), model, cpu_threads=1) as daemon:
                seconds, mebibytes = measure(daemon, requests)
            print(f"{case} ({len(requests[0][0]) >> 10} KiB each): {seconds:.2f} s, {mebibytes:.0f} MiB")


if __name__ == "__main__":
    main()
