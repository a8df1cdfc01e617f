"""Image files as people's tools save them, against Pillow; and their tiles, against transformers."""

import base64
import hashlib
import io
import json
import struct
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageOps

import harness
import parity
import pictures
import tiny_towers

pytestmark = pytest.mark.one_thread

TOOL = harness.BUILD / "tests" / "image" / "tool_picture"
ORIENTATION = 0x0112
PUBLISHED = {
    "qwen3_5": {},
    "gemma4": {},
    "idefics3": {"patch_size": 16, "image_size": 512},
}


def run(text, *arguments):
    return subprocess.run([TOOL, *arguments], input=text, capture_output=True, timeout=120)


def decode(file, *arguments, encode=base64.b64encode):
    result = run(encode(file), *arguments)
    assert result.returncode == 0, result.stderr
    shape, pixels = result.stdout.split(b"\n", 1)
    return np.frombuffer(pixels, np.uint8).reshape(*json.loads(shape), 3)


def refusal(file):
    result = run(base64.b64encode(file))
    assert result.returncode == 1
    return result.stderr.decode()


def saved(mode, kind, **options):
    file = io.BytesIO()
    image = Image.fromarray(pictures.pattern(53, 37, channels=4))
    (image if mode == "RGBA" or mode == "LA" else image.convert("RGB")).convert(mode).save(
        file, kind, **options
    )
    return file.getvalue()


def difference_from_pillow(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return np.abs(decode(file)[0].astype(int) - np.asarray(expected)).max()


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *[(mode, "PNG", {}) for mode in ["RGB", "RGBA", "L", "LA", "P", "1"]],
        ("P", "PNG", {"bits": 2}),
        ("P", "PNG", {"transparency": bytes(range(256))}),
        ("L", "PNG", {"transparency": 100}),
        *[(mode, "JPEG", {}) for mode in ["RGB", "L", "CMYK"]],
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0}),
        ("RGB", "JPEG", {"restart_marker_rows": 1, "xmp": b"<x/>"}),
        *[(mode, "WEBP", {"lossless": lossless}) for mode in ["RGB", "RGBA"] for lossless in [False, True]],
    ],
    ids=str,
)
def test_files_decode_as_in_pillow(mode, kind, options):
    assert difference_from_pillow(saved(mode, kind, **options)) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_set_upright(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif[0x0100], exif[ORIENTATION] = 53, orientation
        assert difference_from_pillow(saved("RGB", kind, exif=exif)) == 0


def test_sixteen_bits_and_interlacing():
    pixels = pictures.pattern(19, 11)
    deep = (pixels.astype(int) * 257).astype(">u2")
    rows = b"".join(b"\0" + row.tobytes() for row in deep)
    assert (decode(pictures.raw_png(19, 11, rows, depth=16))[0] == pixels).all()
    rows = b"".join(b"\0" + row[:, 0].tobytes() for row in deep)
    assert (decode(pictures.raw_png(19, 11, rows, depth=16, colour=0))[0] == pixels[..., :1]).all()

    passes = [
        (0, 0, 8, 8),
        (0, 4, 8, 8),
        (4, 0, 8, 4),
        (0, 2, 4, 4),
        (2, 0, 4, 2),
        (0, 1, 2, 2),
        (1, 0, 2, 1),
    ]
    rows = b"".join(
        b"\0" + row.tobytes() for y, x, down, across in passes for row in pixels[y::down, x::across]
    )
    assert (decode(pictures.raw_png(19, 11, rows, interlaced=True))[0] == pixels).all()


def test_base64_as_tools_write_it():
    file = saved("RGB", "PNG")
    for padding in [b"", b"a", b"ab"]:
        for encode in [base64.encodebytes, lambda data: base64.urlsafe_b64encode(data).rstrip(b"=")]:
            assert (decode(file + padding, encode=encode) == decode(file)).all()
    assert b"not base64" in run(b"iVBO*w0K").stderr
    assert b"limit is 20 MiB" in run(b"A" * (28 << 20)).stderr


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_file_that_was_cut_is_refused(kind):
    file = saved("RGB", kind)
    for length in [16, len(file) * 3 // 4]:
        assert "damaged" in refusal(file[:length])


@pytest.mark.parametrize("interlaced", [False, True])
def test_data_long_after_a_pngs_last_row_is_not_inflated(interlaced):
    file = pictures.raw_png(1, 1, b"\0abc" + bytes(16 << 20), interlaced=interlaced)
    assert decode(file[: len(file) // 2]).tobytes() == b"abc"
    file = pictures.raw_png(1, 1, b"\0abc", interlaced=interlaced)
    assert "CRC" in refusal(file[:-16] + bytes(4) + file[-12:])


def test_refusals_name_the_cause():
    assert "is GIF; send PNG, JPEG or WebP" in refusal(saved("P", "GIF"))
    assert "no known format" in refusal(b"")
    frames = {"save_all": True, "append_images": [Image.new("RGB", (53, 37))]}
    assert "animation" in refusal(saved("RGB", "WEBP", **frames))
    file = saved("L", "JPEG", progressive=True)
    first_scan = file[file.index(b"\xff\xda") :].split(b"\xff\xc4")[0]
    assert "scans" in refusal(file[:-2] + first_scan * 32 + file[-2:])


def test_sizes_are_refused_from_the_header():
    for width, height in [(8193, 8192), (32769, 1), (1, 2**31 - 1)]:
        assert f"is {width} by {height} pixels" in refusal(pictures.raw_png(width, height, b""))
    file = saved("RGB", "JPEG")
    at = file.index(b"\xff\xc0") + 5
    assert "is 60000 by 60000 pixels" in refusal(
        file[:at] + struct.pack(">HH", 60000, 60000) + file[at + 4 :]
    )


def published(folder, name):
    config = tiny_towers.CONFIGS[name] | {"vision_config": PUBLISHED[name], "scale_factor": 4}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", PUBLISHED)
def test_tiles_equal_those_of_transformers(tmp_path, name):
    cases = [case for case in parity.reference("tiles")["cases"] if case["family"] == name]
    for case in cases[-3:] if harness.is_sanitized() else cases:
        tiles = decode(pictures.png(pictures.pattern(*case["size"])), published(tmp_path, name))
        assert list(tiles.shape[:3]) == case["shape"], case
        assert hashlib.sha256(tiles.tobytes()).hexdigest().startswith(case["digest"]), case


@pytest.mark.parametrize(("name", "most_pixels"), [("qwen3_5", 4096 * 32**2), ("gemma4", 280 * 48**2)])
def test_a_sliver_stays_within_the_tokens(tmp_path, name, most_pixels):
    for size in [(32768, 1), (1, 32768)]:
        _, height, width, _ = decode(pictures.png(pictures.pattern(*size)), published(tmp_path, name)).shape
        assert 0 < height * width <= most_pixels
