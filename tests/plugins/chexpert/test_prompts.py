"""MedCLIP's prompt pools."""

import hashlib

import pytest

from vlbench import ConfigError
from vlbench_chexpert.prompts import build_prompt_pools

# The size of each pool that MedCLIP's code builds, and the SHA-256 of its lines.
REFERENCE_POOLS = {
    "Atelectasis": (210, "b196f46f2aacc430ef2c19b0f65b25b9e5c75747d77f4cabd06256affc5de78d"),
    "Cardiomegaly": (15, "43c4404effa2a822b319b47e4e67981880fb01951d62bd56c758f7572b1eda28"),
    "Consolidation": (192, "9c56edcabbfa7d7110b070fd3fa883938c30e333de5cca458068ad87e91e8459"),
    "Edema": (18, "0f350ca1b087b7a225b201b4f47d4668d156669babbbd57e5de9e6911d60143a"),
    "Pleural Effusion": (54, "408804c85a5e96743a8dd52209297df8790015669b66d12068c8290513565110"),
}


def test_prompt_pools_match_medclip_code():
    sizes_and_hashes = {
        class_name: (len(prompts), hashlib.sha256("\n".join(prompts).encode()).hexdigest())
        for class_name, prompts in build_prompt_pools(list(REFERENCE_POOLS)).items()
    }
    assert sizes_and_hashes == REFERENCE_POOLS


@pytest.mark.parametrize(
    ("synonym", "finding"),
    [
        ("Effusion", "Pleural Effusion"),
        ("pleural_effusion", "Pleural Effusion"),
        ("Pulmonary oedema", "Edema"),
    ],
)
def test_build_prompt_pools_accepts_synonyms(synonym, finding):
    assert build_prompt_pools([synonym]) == {synonym: build_prompt_pools([finding])[finding]}


def test_build_prompt_pools_rejects_unknown_findings():
    with pytest.raises(ConfigError, match="for Hernia, Pericardial Effusion;"):
        build_prompt_pools(["Edema", "Hernia", "Pericardial Effusion"])
