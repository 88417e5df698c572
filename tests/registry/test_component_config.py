"""Tests of the parsing of component references."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlbench import ConfigError
from vlbench.registry.component_config import parse_component_configs

PATH_LIKE_STRINGS = (
    st.text("abc/.:\\-_ ,1", min_size=1)
    .map(str.strip)
    .filter(lambda value: value and not value.endswith(","))
)
PARAMETER_NAMES = st.from_regex(r"[a-z_]{1,5}", fullmatch=True)


@given(PATH_LIKE_STRINGS, st.dictionaries(PARAMETER_NAMES, PATH_LIKE_STRINGS))
def test_parsing_preserves_separators_in_paths_and_ids(name, params):
    assignments = ",".join(f"{key}={value}" for key, value in params.items())
    (config,) = parse_component_configs(f"{name}:{assignments}" if params else name)
    assert config.name == name
    assert config.params == params


def test_table_with_lists_expands_to_all_combinations():
    configs = parse_component_configs({"name": "probe", "steps": [1, 2], "init": ["a", "b"]})
    combinations = [(config.params["steps"], config.params["init"]) for config in configs]
    assert combinations == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]


@pytest.mark.parametrize(
    ("component", "offending_value"),
    [
        ("probe:steps=1,steps=2", "steps.*twice"),
        ({"name": "probe", "steps": []}, "steps.*empty"),
        ({"name": "probe", "steps": list(range(1001))}, "1,001"),
        ({"steps": 1}, "'steps': 1"),
    ],
)
def test_parsing_rejects_malformed_component(component, offending_value):
    with pytest.raises(ConfigError, match=offending_value):
        parse_component_configs(component)
