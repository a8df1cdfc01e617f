"""SmolVLM's trained weights, through the official clients. It downloads 500 MB, so it runs only by name:

pytest -rP tests/image/check_clients.py
"""

import subprocess

import anthropic
import numpy as np
import openai

import harness
import pictures
from harness import Daemon

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture in one sentence."


def red_disc():
    y, x = np.ogrid[:300, :400]
    is_inside = (x - 200) ** 2 + (y - 150) ** 2 < 110**2
    return pictures.png(np.where(is_inside[..., None], [220, 20, 20], 255).astype(np.uint8))


def test_the_official_clients_get_a_description(tmp_path):
    folder = subprocess.check_output([harness.TPD, "pull", MODEL], text=True).strip()
    greedy = {"model": "m", "max_tokens": 20, "extra_body": {"temperature": 0}}
    with Daemon(tmp_path, folder, served_name="m", max_image_tokens=64, cpu_threads=1) as daemon:
        with openai.OpenAI(base_url=daemon.url + "/v1", api_key="none") as client:
            chat = client.chat.completions.create(messages=[pictures.user(red_disc(), QUESTION)], **greedy)
        with anthropic.Anthropic(base_url=daemon.url, api_key="none") as client:
            question = pictures.user(red_disc(), QUESTION, block=pictures.messages_block)
            message = client.messages.create(messages=[question], **greedy)
    text = chat.choices[0].message.content
    print(text)
    assert "red" in text.lower() and "circ" in text.lower() and message.content[0].text == text
