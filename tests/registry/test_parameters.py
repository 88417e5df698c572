"""Tests of parameter conversion, in particular for annotations that use `type` aliases."""

from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import Field

import vlbench
from vlbench import ConfigError
from vlbench.registry.parameters import inspect_parameters, validate_parameters

type ImageSize = Literal[224, 384]
type Pooling = Literal["mean", "max"]
type Rates = tuple[float, ...]
type FilePath = Path
type FilePaths = tuple[FilePath, ...]
type OptionalInt = int | None
type OptionalLocation = vlbench.Location | None
type Repeated[T] = tuple[T, ...]
type Nested = int | list[Nested]


def inspect_annotation(annotation):
    """Return the parameters of a dataclass whose only field, `option`, has `annotation`."""
    return inspect_parameters(make_dataclass("Plugin", [("option", annotation)]), preset={})


def convert_value(annotation, raw_value, base_directory=Path()):
    parameters = inspect_annotation(annotation)
    values = validate_parameters(parameters, {"option": raw_value}, base_directory, "adapter 'x'")
    return values["option"]


@pytest.mark.parametrize(
    ("annotation", "raw_value", "expected"),
    [
        (ImageSize, "384", 384),
        (ImageSize | None, "224", 224),
        (ImageSize | None, "none", None),
        (Literal[ImageSize, 512], "224", 224),
        (Annotated[ImageSize, "pixels"], "224", 224),
        (OptionalInt, "None", None),
        (OptionalInt | Pooling, "none", None),
        (OptionalInt | Pooling, "3", 3),
        (Rates, "0.1, 2", (0.1, 2.0)),
        (Rates, 0.5, (0.5,)),
        (Rates | None, "0.1", (0.1,)),
        (Annotated[Rates, Field(min_length=1)], "0.1,2", (0.1, 2.0)),
        (Repeated[int], "1,2", (1, 2)),
        (Nested, [1, [2]], [1, [2]]),
        (vlbench.Views, "4", 4),
        (vlbench.Views | None, "none", None),
        (tuple[vlbench.Views, ...], "0,4", (0, 4)),
        (vlbench.Ensemble, "max", "max"),
        (vlbench.Location, "organization/model", "organization/model"),
    ],
)
def test_conversion_expands_aliases(annotation, raw_value, expected):
    assert convert_value(annotation, raw_value) == expected


@pytest.mark.parametrize(
    ("annotation", "raw_value"),
    [
        (ImageSize, "225"),
        (Pooling, "none"),
        (Rates, "0.1,nan"),
        (Annotated[Rates, Field(min_length=2)], "0.1"),
        (Repeated[int], "1,x"),
        (vlbench.Views, "101"),
        (vlbench.Views | None, "-1"),
        (Annotated[vlbench.Views, Field(le=5)], "6"),
        (Annotated[vlbench.Views, Field(le=5)], "-1"),
    ],
)
def test_conversion_enforces_constraints_of_aliases(annotation, raw_value):
    with pytest.raises(ConfigError, match=f"option={raw_value}"):
        convert_value(annotation, raw_value)


@pytest.mark.parametrize("annotation", [Path, FilePath, FilePath | None])
def test_path_resolves_against_base_directory(annotation, tmp_path):
    assert convert_value(annotation, "weights", tmp_path) == tmp_path / "weights"


@pytest.mark.parametrize(
    "annotation", [tuple[Path, ...], FilePaths, FilePaths | None, Repeated[Path]]
)
def test_path_tuple_resolves_against_base_directory(annotation, tmp_path):
    assert convert_value(annotation, "a,b", tmp_path) == (tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    "annotation", [vlbench.Location, vlbench.Location | None, OptionalLocation]
)
def test_location_resolves_only_if_path_exists(annotation, tmp_path):
    assert convert_value(annotation, "model", tmp_path) == "model"
    (tmp_path / "model").mkdir()
    assert convert_value(annotation, "model", tmp_path) == str(tmp_path / "model")
    assert convert_value(str, "model", tmp_path) == "model"


@pytest.mark.parametrize(
    ("annotation", "is_path"),
    [(str, True), (Pooling, False), (vlbench.Ensemble, False), (Pooling | ImageSize, False)],
)
def test_literal_value_never_names_a_file(annotation, is_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mean").touch()
    paths = inspect_annotation(annotation)["option"].find_paths("mean")
    assert paths == ([tmp_path / "mean"] if is_path else [])


def test_validation_rejects_missing_required_parameter():
    with pytest.raises(ConfigError, match="option=VALUE"):
        validate_parameters(inspect_annotation(int), {}, Path(), "adapter 'x'")


def test_inspect_parameters_resolves_string_annotation_inherited_from_another_module():
    base_class = make_dataclass("Base", [("option", "PurePosixPath")], module="pathlib")

    @dataclass
    class Plugin(base_class):
        pass

    assert inspect_parameters(Plugin, preset={})["option"].annotation.__name__ == "PurePosixPath"
