"""Time the `errors` and `import` commands: `python -m tests.speed error_analysis`.

The baselines start from the finished prediction table. They load no dataset and render no page.
"""

import shutil

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import vlbench
from tests import fakes
from tests.speed.common import (
    create_temporary_workspace,
    measure_api_and_cli,
    preload_functions,
    time_call,
)
from tests.speed.synthetic_features import write_datasets

RESAMPLE_COUNT = 1000
TIMED_RESAMPLE_COUNT = 20


def estimate_bootstrap_seconds(predictions_path, class_names):
    """Extrapolate the seconds to read predictions and bootstrap a confidence interval of AUC."""
    read_seconds, predictions = time_call(pd.read_csv, predictions_path)
    y_true = pd.get_dummies(predictions.label).to_numpy()
    y_score = predictions[class_names].to_numpy()
    sample_count = len(predictions)
    rng = np.random.default_rng(0)
    resamples = rng.integers(sample_count, size=(TIMED_RESAMPLE_COUNT, sample_count))
    scoring_seconds, _ = time_call(
        lambda: [roc_auc_score(y_true[indices], y_score[indices]) for indices in resamples]
    )
    return read_seconds + scoring_seconds * RESAMPLE_COUNT / TIMED_RESAMPLE_COUNT


def measure_commands(directory, **run_options):
    """Time both commands on the results of `prototype`. `run_options` must include 16 shots."""
    preload_functions("find_errors", "import_predictions")
    api_directory = directory / "api"
    vlbench.run(adapters="prototype", out=api_directory, progress=False, **run_options)
    cli_directory = shutil.copytree(api_directory, directory / "cli")
    baseline_directory = shutil.copytree(api_directory, directory / "baseline")
    predictions = vlbench.find_errors(baseline_directory, progress=False).to_frame()

    export_seconds, _ = time_call(predictions.to_csv, directory / "baseline.csv", index=False)
    yield from measure_api_and_cli(
        f"`errors`: {len(predictions):,} predictions and a gallery",
        call_api=lambda: vlbench.find_errors(api_directory, progress=False),
        cli_arguments=["errors", cli_directory],
        baseline_name="pandas' `to_csv`",
        baseline_seconds=export_seconds,
        baseline_modules=["pandas"],
    )

    episode_predictions = predictions[(predictions.shots == "16") & (predictions.seed == 0)]
    predictions_path = directory / "external.csv"
    episode_predictions.to_csv(predictions_path, index=False)
    class_names = sorted(set(episode_predictions.label))
    yield from measure_api_and_cli(
        f"`import`: {len(episode_predictions):,} predictions, with regenerated pages",
        call_api=lambda: vlbench.import_predictions(
            api_directory, predictions_path, name="external", progress=False
        ),
        cli_arguments=["import", cli_directory, predictions_path, "--name", "external"],
        baseline_name="scikit-learn's AUC, bootstrapped",
        baseline_seconds=estimate_bootstrap_seconds(predictions_path, class_names),
        baseline_modules=["pandas", "sklearn.metrics"],
    )


def measure_digits(seed_count=10):
    with create_temporary_workspace() as directory:
        yield from measure_commands(
            directory,
            dataset="digits",
            backbones="pixels",
            plugins=[fakes.PLUGIN_PATH],
            shots=16,
            seeds=seed_count,
        )


def measure_large_dataset(sample_count=20_000, seed_count=30):
    with create_temporary_workspace() as directory:
        (manifest_path,), backbone = write_datasets(directory, sample_count)
        yield from measure_commands(
            directory, dataset=manifest_path, backbones=backbone, shots=[4, 16], seeds=seed_count
        )
