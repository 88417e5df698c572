"""Recording of the failures that do not stop a run."""

import pickle

import pytest

from vlbench import ConfigError, DatasetError, ModelError, VlbenchError
from vlbench.utils.failures import Failure, FailureLog


def record_errors(errors_by_label):
    failure_log = FailureLog()
    for label, error in errors_by_label.items():
        with failure_log.capture_errors(label):
            raise error
    return failure_log


def test_failure_log_keeps_and_logs_only_the_first_failure_of_a_label(caplog):
    failure_log = FailureLog()
    for error in (ModelError("missing weights.pt"), ConfigError("invalid steps")):
        with failure_log.capture_errors("probe"):
            raise error
    assert failure_log.failures == {"probe": Failure("missing weights.pt", ModelError)}
    assert "probe" in failure_log
    (warning,) = caplog.messages
    assert "probe" in warning
    assert "missing weights.pt" in warning


def test_quiet_failure_log_records_without_a_warning(caplog):
    failure_log = FailureLog(quiet=True)
    failure_log.add_failure("probe", Failure("invalid steps", ConfigError))
    assert len(failure_log) == 1
    assert not caplog.messages


def test_capture_errors_propagates_keyboard_interrupt():
    failure_log = FailureLog()
    with pytest.raises(KeyboardInterrupt), failure_log.capture_errors("probe"):
        raise KeyboardInterrupt
    assert not failure_log


def test_failure_from_an_unexpected_exception_has_its_source_file_and_no_error_type():
    failure = record_errors({"probe": KeyError("steps")}).failures["probe"]
    assert failure.error_type is None
    assert failure.message.startswith("KeyError: 'steps'")
    assert "test_failures.py" in failure.message


@pytest.mark.parametrize(
    ("first_type", "second_type", "expected_type"),
    [
        (ModelError, ModelError, ModelError),
        (ModelError, ConfigError, VlbenchError),
        (ModelError, ValueError, VlbenchError),
        (ValueError, ValueError, VlbenchError),
    ],
)
def test_build_error_lists_all_failures_with_their_common_type(
    first_type, second_type, expected_type
):
    failure_log = record_errors({"clip": first_type("clip.pt"), "kad": second_type("kad.pt")})
    error = failure_log.build_error("No backbone loaded")
    assert type(error) is expected_type
    summary, first_line, second_line = str(error).splitlines()
    assert summary == "No backbone loaded:"
    assert first_line.strip().startswith("clip: ")
    assert "clip.pt" in first_line
    assert second_line.strip().startswith("kad: ")
    assert "kad.pt" in second_line


def test_failure_log_is_picklable_even_if_the_exception_is_not():
    class UnpicklableError(DatasetError):
        """An exception whose class is local, so `pickle` cannot import it."""

    failure_log = record_errors({"chest": UnpicklableError("scan7.png is corrupt")})
    restored_log = pickle.loads(pickle.dumps(failure_log))
    assert restored_log.failures == {"chest": Failure("scan7.png is corrupt", DatasetError)}
