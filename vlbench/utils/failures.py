"""Records the components and methods that fail, so that the rest of a run can finish."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from vlbench import errors
from vlbench.errors import VlbenchError, format_bullet_list, format_error
from vlbench.utils.progress import logger


@dataclass(frozen=True)
class Failure:
    """A picklable summary of an exception, which a cluster job can return."""

    message: str
    error_type: type[VlbenchError] | None
    """The exception's closest base class in `vlbench.errors`, or None if it is not a user error."""

    @classmethod
    def from_exception(cls, error: Exception) -> Failure:
        builtin_bases = (base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        return cls(format_error(error), next(builtin_bases, None))


@dataclass
class FailureLog:
    """The first failure of each component, method or dataset, by its label."""

    failures: dict[str, Failure] = field(default_factory=dict)
    quiet: bool = False
    """Whether to skip the warning for each failure, because the caller reports them."""

    def __contains__(self, label: str) -> bool:
        return label in self.failures

    def __len__(self) -> int:
        return len(self.failures)

    def add_failure(self, label: str, failure: Failure) -> None:
        """Record and log `failure` under `label`, unless `label` already has a failure."""
        if self.failures.setdefault(label, failure) is failure and not self.quiet:
            logger.warning(f"{label} cannot run: {failure.message}")

    @contextmanager
    def capture_errors(self, label: str) -> Iterator[None]:
        """Record an exception that the block raises under `label`, and suppress it."""
        try:
            yield
        except Exception as error:
            self.add_failure(label, Failure.from_exception(error))

    def build_error(self, summary: str = "No method could run") -> VlbenchError:
        """Return an exception whose message is `summary`, followed by a list of `failures`."""
        error_types = {failure.error_type for failure in self.failures.values()}
        error_type = error_types.pop() if len(error_types) == 1 else None
        reasons = [f"{label}: {failure.message}" for label, failure in self.failures.items()]
        return (error_type or VlbenchError)(f"{summary}:{format_bullet_list(reasons)}")
