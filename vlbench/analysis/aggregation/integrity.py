"""The integrity issues that a results directory can have. Each fails `leaderboard --check`."""

from dataclasses import dataclass

from vlbench.results.records import SplitRecord
from vlbench.splits.protocol import Shots


@dataclass(frozen=True)
class CorruptFile:
    """A split or result file that failed to load or validate."""

    file_name: str
    reason: str


@dataclass(frozen=True)
class ComparisonKeyMismatch:
    """Unranked results whose data or protocol differ from those in the run manifest."""

    split: SplitRecord
    comparison_key: str
    file_names: list[str]


@dataclass(frozen=True)
class MethodKeyMismatch:
    """Unranked results whose method key differs from the run manifest's for that method name."""

    method_name: str
    file_names: list[str]


@dataclass(frozen=True)
class MixedComparisonKeys:
    """Results with several comparison keys in a directory that has no run manifest."""

    key_count: int


@dataclass(frozen=True)
class AmbiguousLabel:
    """A component or prompt set label that refers to more than one key."""

    label: str


@dataclass(frozen=True)
class ConflictingEpisodes:
    """Files that contain different results for the same method, shots and seed."""

    method_name: str
    shots: Shots
    file_names: list[str]


@dataclass(frozen=True)
class ConflictingSplitFiles:
    """Split files with the same key, but different origins or attribute values."""

    file_names: list[str]


type IntegrityIssue = (
    CorruptFile
    | ComparisonKeyMismatch
    | MethodKeyMismatch
    | MixedComparisonKeys
    | AmbiguousLabel
    | ConflictingEpisodes
    | ConflictingSplitFiles
)
