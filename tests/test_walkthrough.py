"""Run the README's first command, the walk-through and the Python reference's examples.

They run on synthetic images with a fake backbone, so numbers, method names and statistical
conclusions are masked. All other output must match the manual.
"""

import doctest
import hashlib
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.docs_helpers import REPOSITORY_ROOT, read_code_blocks, read_commands, stub_hub_models
from tests.io.loopback import serve_files
from vlbench.planning import method_selection
from vlbench_medmnist import SUBSET_METADATA, dataset

IMAGES_PER_CLASS = 48
COMPONENT_PATTERN = r"(siglip|dinov2|auto|prototype|logistic-regression)"
REPLACEMENTS_BY_PATTERN = {
    r"[·├┤●─*]": "",
    r"\s+": " ",
    rf"{COMPONENT_PATTERN}( / {COMPONENT_PATTERN})?": "METHOD",
    r"[-+]?\d+(,\d{3})*(\.\d*)?": "#",
    r"# (?=[,\]])": "#",
    r"# to #": "#",
    r"# intermediate layers; unlabeled images": "#",
    r"METHOD((,| and| or) METHOD)+": "METHOD",
    r"METHOD (is|are) not significantly worse|all other methods are significantly worse": "RANKING",
    r"is (better than|worse than|not significantly different from)": "COMPARISON",
}
"""Substitutions, applied in order, that remove all text that depends on the backbone."""


def mask_results(output):
    for pattern, replacement in REPLACEMENTS_BY_PATTERN.items():
        output = re.sub(pattern, replacement, output)
    return output.strip()


class MaskedOutputChecker(doctest.OutputChecker):
    """A doctest checker that compares outputs after `mask_results`."""

    def check_output(self, expected_output, actual_output, option_flags):
        return mask_results(expected_output) == mask_results(actual_output)


def create_class_images(class_index, image_count, seed):
    """Return uint8 images of shape (image_count, 12, 12): a pattern per class, plus noise."""
    pattern = np.random.default_rng(class_index).integers(0, 70, (3, 3))
    upscaled_pattern = pattern.repeat(4, axis=0).repeat(4, axis=1)
    noise = np.random.default_rng([class_index, seed]).integers(0, 180, (image_count, 12, 12))
    return (upscaled_pattern + noise).astype(np.uint8)


@pytest.fixture(autouse=True)
def configure_environment(tmp_path, monkeypatch):
    """Use a fake backbone, 5 seeds, a fixed terminal width and an empty working directory."""
    stub_hub_models(monkeypatch)
    monkeypatch.setattr(method_selection, "DEFAULT_SEED_COUNT", 5)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_walkthrough_dataset(configure_environment):
    """Write `scans/` with the walk-through's file name patterns, and two images per patient."""
    example_paths = map(Path, read_code_blocks("walkthrough.md", "text")[0].split())
    for class_index, example_path in enumerate(example_paths):
        example_path.parent.mkdir(parents=True)
        example_patient_id, example_image_id = map(int, re.findall(r"\d+", example_path.name))
        filename_template = re.sub(r"\d+", "{:04}", example_path.name)
        # The offset is 0 for the second class, whose example file the Python reference opens.
        first_patient_id = example_patient_id + 100 * (class_index - 1)
        images = create_class_images(class_index, IMAGES_PER_CLASS, seed=0)
        for image_index, pixels in enumerate(images):
            patient_offset, image_offset = divmod(image_index, 2)
            filename = filename_template.format(
                first_patient_id + patient_offset, example_image_id + image_offset
            )
            Image.fromarray(pixels).save(example_path.with_name(filename))


@pytest.mark.usefixtures("write_walkthrough_dataset")
def test_walkthrough_commands_print_documented_output(cli):
    commands = read_commands("walkthrough.md")
    assert len(commands) == 8
    for command_line, expected_output in commands:
        result = cli(*shlex.split(command_line)[1:])
        assert result.code == 0, result
        actual_output = mask_results(result.err + result.out)
        for expected_excerpt in re.split(r"(?m)^\.\.\.$", expected_output):
            assert mask_results(expected_excerpt) in actual_output, command_line
    (latex_source,) = read_code_blocks("walkthrough.md", "latex")
    included_paths = re.findall(r"{(paper/.*)}", latex_source)
    assert len(included_paths) == 4
    for included_path in included_paths:
        assert list(Path("board").glob(f"{included_path}.*")), included_path


@pytest.mark.usefixtures("write_walkthrough_dataset")
def test_python_reference_examples_print_documented_output():
    session_source = "\n".join(read_code_blocks("python.md", "pycon"))
    examples = doctest.DocTestParser().get_doctest(session_source, {}, "python.md", None, 0)
    results = doctest.DocTestRunner(MaskedOutputChecker(), verbose=False).run(examples)
    assert results.failed == 0
    assert results.attempted > 20


def test_readme_first_command_downloads_and_ranks_dataset(cli, monkeypatch):
    """A loopback server provides a synthetic archive in MedMNIST's format."""
    arrays = {}
    images_per_class_by_split = {"train": 16, "val": 4, "test": 10}
    for seed, (split_name, image_count) in enumerate(images_per_class_by_split.items()):
        arrays[f"{split_name}_images"] = np.concatenate(
            [create_class_images(class_index, image_count, seed) for class_index in (0, 1)]
        )
        arrays[f"{split_name}_labels"] = np.uint8([[0], [1]]).repeat(image_count, axis=0)
    archive_path = Path("archive.npz")
    np.savez_compressed(archive_path, **arrays)
    archive_bytes = archive_path.read_bytes()
    monkeypatch.setitem(
        SUBSET_METADATA["breastmnist"], "md5", hashlib.md5(archive_bytes).hexdigest()
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(method_selection, "DEFAULT_SEED_COUNT", 1)
    command_line = read_commands(REPOSITORY_ROOT / "README.md")[0].command_line
    with serve_files() as server:
        server.files["breastmnist_224.npz"] = archive_bytes
        monkeypatch.setattr(dataset, "URL_TEMPLATE", server.url + "/{}?download=1")
        result = cli(*shlex.split(command_line)[1:])
    assert result.code == 0, result
    report_path = "vlbench-results/breastmnist/README.md"
    assert f"Full report: {report_path}" in mask_results(result.out)
    assert "Not the published data" in Path(report_path).read_text(encoding="utf-8")
