"""The lint rule that keeps the modules apart."""

import pytest

import check_includes


@pytest.mark.parametrize(
    ("path", "include"),
    [
        ("src/engine/rank.c", '"tpd/model.h"'),
        ("src/sched/pool.c", '"tpd/step.h"'),
        ("src/api/resume.c", '"tpd/journal.h"'),
        ("src/daemon/server.c", '"api/routes.h"'),
        ("src/api/call.h", '"daemon/quarantine.h"'),
        ("src/api/dialects/block.c", '"api/reply.h"'),
        ("src/device/cuda/backend.c", '"device/sampling.h"'),
        ("src/device/cuda/backend.c", "<cublasLt.h>"),
    ],
)
def test_allowed(path, include):
    assert not list(check_includes.violations(path, f"#include {include}\n"))


@pytest.mark.parametrize(
    ("path", "include", "problem"),
    [
        ("src/sched/pool.c", '"tpd/device.h"', "sched may not include device"),
        ("src/base/log.c", '"tpd/config.h"', "base may not include config"),
        ("include/tpd/http.h", '"tpd/journal.h"', "http may not include supervise"),
        ("src/cli/check.c", '"api/keys.h"', '"api/keys.h" is private to another module'),
        ("src/cli/check.c", '"../api/keys.h"', '"../api/keys.h" is private to another module'),
        ("include/tpd/api.h", '"api/keys.h"', 'a public header may not include the private "api/keys.h"'),
        ("src/api/status.c", '"daemon/server.h"', '"daemon/server.h" is not in a layer that api/status may'),
        ("src/api/call.c", '"api/routes.h"', '"api/routes.h" is not in a layer'),
        ("src/api/call.c", '"routes.h"', '"routes.h" is not in a layer'),
        ("src/api/call_answer.c", '"api/api.h"', '"api/api.h" is not in a layer'),
        ("src/api/reply.h", '"api/call.h"', '"api/call.h" is not in a layer'),
        ("src/api/dialects/block.c", '"api/generation.h"', '"api/generation.h" is not in a layer'),
        ("src/api/dialects/block.c", '"tpd/http.h"', "a dialect may not include http"),
        ("src/daemon/quarantine.c", '"api/call.h"', '"api/call.h" is not in a layer'),
        ("src/daemon/drill.c", '"api/call_parts.h"', '"api/call_parts.h" is not in a layer'),
        ("src/engine/start/memory_plan.c", '"engine/rank_pool.h"', '"engine/rank_pool.h" is not in a layer'),
        ("src/engine/engine.c", '"engine/start/stages.h"', '"engine/start/stages.h" is not in a layer'),
        ("src/engine/rank.c", '"start/startup.h"', '"start/startup.h" is not in a layer'),
        ("src/cli/check.c", "<ev.h>", "<ev.h> belongs in src/http/"),
        ("src/engine/rank.c", "<nccl.h>", "<nccl.h> belongs in src/device/cuda/"),
    ],
)
def test_refused(path, include, problem):
    [violation] = check_includes.violations(path, f"\n#include {include}\n")
    assert violation.startswith(f"{path}:2: {problem}")
