"""Extract code blocks and commands from the manual, and run them without downloading models."""

import re
from pathlib import Path
from typing import NamedTuple

from tests import fakes
from vlbench_hub.transformers_models import TransformersModel

REPOSITORY_ROOT = Path(__file__).parents[1]
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"


class DocumentedCommand(NamedTuple):
    """A `vlbench` command line in the manual, with the output that is shown below it."""

    command_line: str
    expected_output: str


def read_code_blocks(page_path, language_pattern):
    """Return the fenced code blocks of a page whose language matches `language_pattern`.

    A relative `page_path` is resolved against `DOCS_DIRECTORY`.
    """
    markdown = (DOCS_DIRECTORY / page_path).read_text(encoding="utf-8")
    return re.findall(rf"```(?:{language_pattern})\n(.*?)```", markdown, re.DOTALL)


def read_commands(page_path):
    """Return each `vlbench` command in the shell and console blocks of a page, in order."""
    commands = []
    for code_block in read_code_blocks(page_path, "sh|console"):
        joined_lines = code_block.replace("\\\n", "")
        for transcript in re.split(r"(?m)^(?=\$ |vlbench |pip )", joined_lines):
            first_line, _, expected_output = transcript.removeprefix("$ ").partition("\n")
            if first_line.startswith("vlbench "):
                command_line, _, _ = first_line.partition("  # ")
                commands.append(DocumentedCommand(command_line, expected_output))
    return commands


class LayeredPixelBackbone(fakes.PixelBackbone):
    """A `PixelBackbone` whose two intermediate layers are the halves of its pooled features."""

    def encode_images(self, images, tokens=False):
        features = super().encode_images(images, tokens)
        return {**features, "layers": features["pooled"].reshape(len(images), 2, -1)}


def stub_hub_models(monkeypatch):
    """Make every transformers backbone delegate to a fake backbone, so none is downloaded."""
    fake_backbone = LayeredPixelBackbone()
    for method_name in ("prepare", "encode_images", "encode_kinds", "encode_texts", "logit_scale"):
        fake_method = staticmethod(getattr(fake_backbone, method_name))
        monkeypatch.setattr(TransformersModel, method_name, fake_method)
    monkeypatch.setattr(TransformersModel, "describe", lambda _, spec: spec)
    for method_name in ("fingerprint", "text_fingerprint"):
        monkeypatch.setattr(TransformersModel, method_name, lambda _: "fake")
