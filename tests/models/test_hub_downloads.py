"""Selection of the files that are downloaded from the hub."""

import fnmatch

import vlbench


def test_model_folder_requests_only_a_weight_pattern_that_exists(tmp_path, monkeypatch):
    remote_names = ["config.json", "pytorch_model.bin", "onnx/model.safetensors"]
    requested_patterns = []

    def download_snapshot(repo_id, allow_patterns, **options):
        for pattern in allow_patterns:
            requested_patterns.append(pattern)
            for name in fnmatch.filter(remote_names[:2], pattern):
                (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: remote_names)
    directory = vlbench.model_folder("lab/model", weights=["*.safetensors", "*.bin"])
    assert (directory / "pytorch_model.bin").exists()
    assert "*.safetensors" not in requested_patterns
