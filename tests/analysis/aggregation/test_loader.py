import pytest

from vlbench import ConfigError, ResultsError
from vlbench.analysis.aggregation.loader import load_leaderboard, parse_metric_name


def test_parse_metric_name_normalizes_case_and_separators():
    assert parse_metric_name(" Balanced-Accuracy") == "balanced_accuracy"


def test_load_leaderboard_rejects_empty_directory(tmp_path):
    with pytest.raises(ResultsError, match=tmp_path.name):
        load_leaderboard(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "content", "error_type", "expected_pattern"),
    [
        ("benchmark.toml", "name = ", ConfigError, r"benchmark\.toml"),
        ("benchmark.toml", "specificity = 2", ConfigError, "specificity"),
        ("benchmark.toml", "rank_by = 'dice'", ConfigError, "dice"),
        ("current.json", "{}", ResultsError, r"current\.json"),
        ("suite.json", "[", ResultsError, r"suite\.json"),
        ("suite.json", '{"datasets": {"knee5": "knee"}}', ResultsError, "knee5"),
    ],
)
def test_load_leaderboard_rejects_invalid_directory_contents(
    tmp_path, file_name, content, error_type, expected_pattern
):
    (tmp_path / file_name).write_text(content, encoding="utf-8")
    with pytest.raises(error_type, match=expected_pattern):
        load_leaderboard(tmp_path)
