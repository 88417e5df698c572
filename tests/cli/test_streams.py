"""Encoding of the standard streams."""

import os
import subprocess
import sys

from tests.io.image_factories import create_texture, save_image


def test_redirected_output_is_utf8_regardless_of_code_page(tmp_path):
    for seed, label in enumerate(["肺炎", "正常"] * 3):
        save_image(tmp_path / label / f"{seed}.png", create_texture(seed, 64))
    command = [sys.executable, "-m", "vlbench", "inspect", tmp_path]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run(command, capture_output=True, env=environment)
    assert "肺炎" in process.stdout.decode(), process.stderr
