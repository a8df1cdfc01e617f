#!/usr/bin/env python3
"""Enforces which module may include which. usage: check_includes.py FILE...

A module is a folder of src/ together with its headers in include/tpd/. Other modules see only those headers.
`api` and `daemon` share some private ones, in layers.
"""

import pathlib
import re
import sys
from collections.abc import Iterator

# Besides its own headers and those of base and config.
MAY_INCLUDE: dict[str, set[str]] = {
    "base": set(),
    "config": set(),
    "image": set(),
    "checkpoint": {"image"},
    "text": set(),
    "http": set(),
    "sched": {"image"},
    "comm": set(),
    "device": {"comm"},
    "model": {"checkpoint", "device", "image"},
    "supervise": {"comm"},
    "cluster": {"comm", "supervise"},
    "engine": {"sched", "model", "checkpoint", "device", "comm", "supervise", "cluster", "image"},
    # The engine's interface is written in the types of checkpoint and sched.
    "api": {"http", "text", "engine", "supervise", "checkpoint", "sched", "image"},
}
MAY_INCLUDE["daemon"] = MAY_INCLUDE["api"] | {"api", "cluster"}
MAY_INCLUDE["cli"] = set(MAY_INCLUDE)

# Public headers that are not named after their module.
HEADER_OWNERS = {
    "answer": "text",
    "conversation": "text",
    "net": "base",
    "record": "base",
    "step": "base",
    "stamp": "base",
    "page_log": "sched",
    "glu": "base",
    "cache_layout": "base",
    "quantised": "device",
    "tower": "image",
    "tower_ops": "device",
    "model_tower": "model",
    "tower_kinds": "base",
    "tensor": "device",
    "card": "device",
    "journal": "supervise",
    "grammar": "text",
}

# Headers of libraries that must stay replaceable or optional, and where each may be included.
CONFINED = {
    r"(cuda|cublas|nccl)\w*\.h": ("src/device/cuda/", "src/comm/nccl"),
    r"http_parser\.h": ("src/http/",),
    r"ev\.h": ("src/http/", "src/api/", "src/daemon/", "include/tpd/http.h"),
    r"openssl/ssl\.h": ("src/cluster/channel",),
    r"png\.h|jpeglib\.h|webp/.*": ("src/image/",),
    r"curl/.*": ("src/cli/",),
}

# The layers of api, daemon and engine, lowest first: the files, and the private headers they may include.
# A file is in the first layer that matches it.
DIALECT_HEADERS = r"api/(dialects/\w+|request|reply|custom_input|images\w*|problem|served_model|fields)"
SERVICES = r"daemon/(worker_pool|quarantine)"
LAYERS = [
    (rf"{SERVICES}|daemon/connection_store", rf"{SERVICES}|daemon/connection_store"),
    (DIALECT_HEADERS, DIALECT_HEADERS),
    (r"api/call\w*", rf"api/(?!routes|api\b).*|{SERVICES}"),
    (r"api/.*", r"api/.*"),
    (r"daemon/.*", r"(api|daemon)/(?!call_).*"),
    (r"engine/start/memory_plan", r"engine/start/memory_plan"),
    (r"engine/start/(speculation|estimate)", r"engine/start/(memory_plan|speculation)"),
    (r"engine/start/.*", r"engine/(start/.*|rank_pool)"),
    (r"engine/engine", r"engine/(\w+|start/startup)"),
    (r"engine/.*", r"engine/\w+"),
]
# Dialects do no I/O.
NOT_FOR_DIALECTS = {"http", "engine", "supervise"}

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')


def header_owner(header: str) -> str:
    name = pathlib.PurePath(header).stem
    return HEADER_OWNERS.get(name, name)


def check_foreign(path: str, header: str) -> str | None:
    for pattern, places in CONFINED.items():
        if re.fullmatch(pattern, header) and not path.startswith(places):
            return f"<{header}> belongs in {' or '.join(places)}"
    return None


def check_layers(path: str, header: str) -> str | None:
    name = path.removeprefix("src/").rpartition(".")[0]
    allowed = next(headers for files, headers in LAYERS if re.fullmatch(files, name))
    if re.fullmatch(allowed, header.removesuffix(".h")):
        return None
    return f'"{header}" is not in a layer that {name} may include'


def check_own(path: str, header: str) -> str | None:
    is_public = path.startswith("include/")
    module = header_owner(path) if is_public else path.split("/")[1]
    if module not in MAY_INCLUDE:
        return f"{module} is not in the table of modules"

    if header.startswith("tpd/"):
        shared = {"base"} if module == "base" else {"base", "config"}
        allowed = MAY_INCLUDE[module] | shared | {module}
        if path.startswith("src/api/dialects/"):
            module, allowed = "a dialect", allowed - NOT_FOR_DIALECTS
        owner = header_owner(header)
        return None if owner in allowed else f"{module} may not include {owner}"
    if is_public:
        return f'a public header may not include the private "{header}"'
    folder = header.split("/")[0]
    if module in ("api", "daemon") and (folder in ("api", "daemon") or folder not in MAY_INCLUDE):
        return check_layers(path, header)
    if module == "engine" and (folder == module or folder not in MAY_INCLUDE):
        return check_layers(path, header)
    if ".." in header or (folder in MAY_INCLUDE and folder != module):
        return f'"{header}" is private to another module'
    return None


def violations(path: str, text: str) -> Iterator[str]:
    """`path` is relative to the top of the repository, under src/ or include/."""
    for number, line in enumerate(text.splitlines(), 1):
        if match := INCLUDE.match(line):
            check = check_foreign if match[1] == "<" else check_own
            if problem := check(path, match[2]):
                yield f"{path}:{number}: {problem}"


def main() -> int:
    found = [line for path in sys.argv[1:] for line in violations(path, pathlib.Path(path).read_text())]
    for line in found:
        print(line, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
