"""The operator's own chat template, as editors save it."""

import subprocess

import jinja2
import pytest

import harness


@pytest.mark.parametrize("tag", ["{{ messages }}", "{{ messages -}}", "{% if messages %}x{% endif %}"])
def test_blanks_after_the_last_tag_get_a_warning_if_they_reach_the_prompt(tmp_path, tiny_model, tag):
    template = tmp_path / "template.jinja"
    config = harness.write_config(tmp_path, tiny_model, 8000, chat_template=str(template), cpu_threads=1)
    for ending in ["\r\n", " \n", "\n\n", "\r\r\r"]:
        template.write_bytes((tag + ending).encode())
        reference = jinja2.Environment(trim_blocks=True).from_string(tag + ending).render(messages="x")
        check = subprocess.run([harness.TPD, "check", "--config", config], capture_output=True, text=True)
        assert check.returncode == 0, check.stderr
        assert ("after its last tag" in check.stderr) == (reference != "x"), repr(ending)
