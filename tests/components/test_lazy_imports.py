"""Tests that the base classes of plugins can be used without importing torch."""

import subprocess
import sys
import textwrap


def test_plugin_contract_does_not_import_torch():
    script = textwrap.dedent("""
        import sys
        from vlbench import (
            Adapter, Dataset, Runtime, Selector, TorchBackbone, TorchModule, Towers,
            TunedPredictor, load_strictly, model_folder, tune,
        )

        Runtime().resolved().check_device()
        print(sorted(sys.modules.keys() & {"torch", "safetensors", "huggingface_hub", "numba"}))
    """)
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
