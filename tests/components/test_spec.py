"""Tests that the members of the `Capability` alias reach the planner and the result records.

`get_args` returns an empty tuple for a `type` alias, without an error.
"""

from vlbench.results.store import ResultStore


def read_methods(output_directory):
    """Return the record of each stored method that is not a baseline, by label."""
    results = ResultStore(output_directory / "results").read_all().results
    methods = [result.header.method for result in results]
    return {method.label: method for method in methods if not method.baseline}


def test_adapter_that_needs_features_runs_on_each_backbone(run_benchmark):
    leaderboard = run_benchmark(backbones=["pixels", "mute"], shots=1, seeds=1)
    assert read_methods(leaderboard.folder).keys() == {"pixels / means", "mute / means"}


def test_method_record_associates_feature_key_with_backbone(run_benchmark):
    leaderboard = run_benchmark(shots=1, seeds=1)
    method = read_methods(leaderboard.folder)["pixels / means"]
    assert method.keys_by_label["pooled", "pixels"] == method.input_keys["pooled"]
