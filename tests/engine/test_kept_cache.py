"""The KV cache outlives the process under systemd, and is computed again whenever it cannot be trusted.

Kills at random moments are in the soak's mode `kills`, and in tests/sched/test_page_log.c.
"""

import os
import re
import shutil

import harness
import tiny
from fault_harness import PROMPT_EXIT
from kept_memory import CACHE, PAGE_LOG, cached_tokens, flip, killed_after, stored
from systemd_harness import NO_START_LIMIT, Service

PROMPT = list(range(10, 80))
ALL = 64  # its whole pages
AGAIN = "the kept KV cache is computed again: "
OPTIONS = {"unit": NO_START_LIMIT, "environment": PROMPT_EXIT, "cpu_threads": 1, "kv_cache_tokens": 1024}


class Restarts:
    """A service that has answered PROMPT, and must give the same bits after each restart."""

    def __init__(self, service):
        self.service, self.answers = service, {}
        assert self.cached() == 0

    def cached(self):
        return cached_tokens(self.service, PROMPT, self.answers)

    def after(self, disturb):
        """The tokens that were still cached, and the warnings about the cache."""
        exits, logged = len(self.service.exits()), len(self.service.log())
        disturb()
        self.service.wait_for_exit(exits)
        self.service.wait_until_ready()
        cached = self.cached()
        return cached, re.findall(r"warning: (.*kept KV cache.*)", self.service.log()[logged:])

    def after_change(self, **settings):
        harness.change_config(self.service.config, **settings)
        return self.after(self.service.restart)

    def after_flip(self, name, offset):
        def damage():
            with killed_after(self.service):
                flip(stored(self.service, name)[-1], offset)

        return self.after(damage)


def test_it_outlives_kills_hand_overs_and_faults_until_the_unit_stops(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, devices=["cpu", "cpu"], **OPTIONS) as service:
        restarts = Restarts(service)
        assert restarts.after(service.kill) == (ALL, [])
        assert restarts.after_change(
            served_name="another", cpu_threads=4, watchdog={"stall_timeout_s": 30}
        ) == (ALL, [])
        assert restarts.after(lambda: service.drill("async-error", 1)) == (ALL, [])
        salted = service.post("/v1/completions", prompt=PROMPT, max_tokens=1, cache_salt="another client")
        assert salted["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert [len(stored(service, name)) for name in (CACHE, PAGE_LOG)] == [2, 1]
        service.stop()
        assert not stored(service, "tpd-")


def test_a_flipped_bit_costs_the_pages_from_there_on(tmp_path, tiny_model):
    complaint = "1 of 4 entries of the kept KV cache failed their check, and will be computed again"
    with Service(tmp_path, tiny_model, devices=["cpu", "cpu"], **OPTIONS) as service:
        restarts = Restarts(service)
        # The third entry's key, the first page of one rank, and the word that says not to trust the log.
        assert restarts.after_flip(PAGE_LOG, 24 + 2 * 40 + 20) == (32, [complaint])
        assert restarts.after_flip(CACHE, 100) == (0, [complaint])
        cached, (warning,) = restarts.after_flip(PAGE_LOG, 3)
        assert cached == 0 and warning.startswith(AGAIN)

        def shorten_log():
            with killed_after(service):
                os.truncate(stored(service, PAGE_LOG)[0], 100)

        assert restarts.after(shorten_log) == (0, [AGAIN + "its page log is missing or damaged"])
        assert restarts.after(service.kill) == (ALL, [])


def test_all_is_computed_again_after_a_doubt_or_a_change_and_the_log_says_why(tmp_path):
    model = tiny.write(tmp_path / "model")
    with Service(tmp_path, model, **OPTIONS) as service:
        restarts = Restarts(service)
        doubt = AGAIN + "a device fault or a bad result casts doubt on it"
        assert restarts.after(lambda: service.drill("device-fault")) == (0, [doubt])
        (model / "model.safetensors").touch()
        assert restarts.after(service.kill) == (0, [AGAIN + "a file of the model has changed"])
        layout = AGAIN + "the devices, or a setting that shapes the cache, have changed"
        restarts.answers.clear()
        assert restarts.after_change(kv_cache_type="fp8") == (0, [layout])
        assert restarts.after(service.kill) == (ALL, [])
        assert [len(stored(service, name)) for name in (CACHE, PAGE_LOG)] == [1, 1]
        off = AGAIN + "restart.keep_cache or prefix_cache is off"
        assert restarts.after_change(restart={"keep_cache": False}) == (0, [off])
        assert not stored(service, CACHE) + stored(service, PAGE_LOG)


def test_a_doubt_outlasts_a_process_that_could_not_start(tmp_path):
    """That one hears of the fault, and ends before it reaches the cache. The next hears only of its end."""
    model = tiny.write(tmp_path / "model")
    with Service(tmp_path, model, **OPTIONS) as service:
        restarts = Restarts(service)
        (model / "config.json").rename(model / "hidden")
        service.override(**NO_START_LIMIT, RestartPreventExitStatus="")
        service.drill("device-fault")
        service.wait_for_exit(1)
        (model / "hidden").rename(model / "config.json")
        service.wait_until_ready()
        assert restarts.cached() == 0
        assert AGAIN + "a device fault" in service.log()


def test_an_upgrade_keeps_it_unless_the_arithmetic_changes(tmp_path, tiny_model):
    """The new programs are copies of this one; the second has another digest of the sources that compute."""
    folder = tmp_path / "new"
    folder.mkdir()
    other, count = re.subn(rb"(?<=arithmetic )[0-9a-f]{16}(?= by)", b"0" * 16, harness.TPD.read_bytes())
    assert count == 1
    shutil.copy(harness.TPD, folder / "same")
    shutil.copy(harness.TPD, folder / "other").write_bytes(other)
    service = Service(tmp_path, tiny_model, **OPTIONS)
    shared = service.manager.share(folder)
    with service:
        restarts = Restarts(service)
        for name, expected in ("same", (ALL, [])), ("other", (0, [AGAIN + "the arithmetic has changed"])):
            service.override(ExecStart=["", f"{shared}/{name} serve --config /etc/tpd/tpd.json"])
            assert restarts.after(service.restart) == expected
        assert "(kept and verified)" not in service.log()  # the weights go with any new program
