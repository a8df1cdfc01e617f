"""Weights outlive the process under systemd, and are loaded afresh whenever they cannot be trusted."""

import json
import pathlib

import tiny
from fault_harness import PROMPT_EXIT, complete
from kept_memory import WEIGHTS, stored
from systemd_harness import NO_START_LIMIT, Service

KEPT = "(kept and verified)"


def stored_weights(service):
    return stored(service, WEIGHTS)


def ranks_that_keep(service, disturb):
    """Also checks that the answer is the same afterwards, and that nothing stale stays in the store."""
    before, exits = service.log().count(KEPT), len(service.exits())
    disturb()
    service.wait_for_exit(exits)
    service.wait_until_ready()
    assert complete(service, "Once", max_tokens=8) == service.undisturbed
    assert len(stored_weights(service)) == len(service.get("/status")["ranks"])
    return service.log().count(KEPT) - before


def test_kept_weights_are_used_only_while_they_can_be_trusted(tmp_path):
    model = tiny.write(tmp_path / "model")
    options = {"devices": ["cpu", "cpu"], "unit": NO_START_LIMIT, "environment": PROMPT_EXIT}
    with Service(tmp_path, model, **options) as service:
        service.undisturbed = complete(service, "Once", max_tokens=8)
        assert ranks_that_keep(service, service.kill) == 2
        assert ranks_that_keep(service, service.restart) == 2
        maps = pathlib.Path(f"/proc/{service.host_pid()}/maps").read_text().splitlines()
        assert {line.split()[1] for line in maps if "tpd-weights" in line} == {"r--s"}

        with open(stored_weights(service)[0], "r+b") as weights:
            weights.seek(5000)
            weights.write(b"damage")
        assert ranks_that_keep(service, service.kill) == 1
        assert "failed their check" in service.log()

        assert ranks_that_keep(service, lambda: service.drill("device-fault", 1)) == 0
        (model / "model.safetensors").touch()
        assert ranks_that_keep(service, service.kill) == 0

        service.config.write_text(json.dumps(json.loads(service.config.read_text()) | {"devices": ["cpu"]}))
        assert ranks_that_keep(service, service.restart) == 0
        service.stop()
        assert not stored_weights(service)


def test_a_setting_turns_it_off(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, restart={"keep_weights": False}) as service:
        assert not stored_weights(service)
