"""Pictures for tests, and the blocks in which each dialect sends one. Needs only numpy."""

import base64
import hashlib
import struct
import zlib

import numpy as np


def pattern(width, height, seed=0, channels=3):
    """Slopes, edges and some noise: [height][width][channels] bytes that depend only on the arguments."""
    y, x, channel = np.ogrid[:height, :width, :channels]
    grain = np.frombuffer(hashlib.shake_128(bytes([seed])).digest(61 * 67 * channels), np.uint8)
    grain = grain.reshape(61, 67, channels)[y % 61, x % 67, channel] // 8
    squares = (x // (9 + seed) + y // (13 + channel)) % 2 * 90
    return ((x * (channel + 1) + y * (3 - channel) + 40 * seed) % 130 + squares + grain).astype(np.uint8)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def raw_png(width, height, rows, depth=8, colour=2, interlaced=False):
    """`rows` are the filtered bytes, which need not suit the header."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    parts = [chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows, 1)), chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def png(pixels):
    height, width, _ = pixels.shape
    return raw_png(width, height, b"".join(b"\0" + row.tobytes() for row in pixels))


def url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def chat_block(file):
    return {"type": "image_url", "image_url": {"url": url(file)}}


def messages_block(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def responses_block(file):
    return {"type": "input_image", "image_url": url(file)}


def user(*parts, block=chat_block, text="text"):
    """A user's message of texts and image files."""
    content = [{"type": text, "text": part} if isinstance(part, str) else block(part) for part in parts]
    return {"role": "user", "content": content}
