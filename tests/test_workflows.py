"""The GitHub Actions workflows of the repository and of scaffolded plugins."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest

from tests.report.leaderboard_factory import create_example_results
from vlbench import leaderboard

REPOSITORY_ROOT = Path(__file__).parents[1]
WORKFLOW_DIRECTORY = REPOSITORY_ROOT / ".github/workflows"
WORKFLOW_PATHS = sorted(WORKFLOW_DIRECTORY.glob("*.yml"))
SCAFFOLD_WORKFLOW_PATH = REPOSITORY_ROOT / "vlbench/scaffold/templates/workflow.yml.jinja"


def get_report_packages():
    workflow = (WORKFLOW_DIRECTORY / "leaderboards.yml").read_text()
    return set(re.search("REPORT_PACKAGES: (.*)", workflow)[1].split())


def run_cli_with_packages(installed_packages, *arguments):
    """Run the CLI with every dependency outside `installed_packages` blocked, and return stdout."""
    dependencies = {re.match(r"[\w-]+", requirement)[0] for requirement in requires("vlbench")}
    module_names = {"scikit-learn": "sklearn", "pillow": "PIL"}
    blocked_modules = {
        module_names.get(package, package.replace("-", "_"))
        for package in dependencies - installed_packages - {"vlbench"}
    }
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked_modules}));"
        "from vlbench.cli.app import main; main()"
    )
    return subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_workflows_pass_actionlint():
    process = subprocess.run(["actionlint", *WORKFLOW_PATHS], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "")


@pytest.mark.parametrize(
    "path", [*WORKFLOW_PATHS, SCAFFOLD_WORKFLOW_PATH], ids=lambda path: path.name
)
def test_workflow_does_not_install_cuda(path):
    jobs = path.read_text().split("runs-on:")[1:]
    assert jobs
    for job in jobs:
        assert re.search("REPORT_PACKAGES|whl/cpu|--torch-backend cpu", job)


def test_workflows_do_not_push_to_main():
    push_commands = [
        command
        for path in [*WORKFLOW_PATHS, SCAFFOLD_WORKFLOW_PATH]
        for command in re.findall("git push.*", path.read_text())
    ]
    assert push_commands == ['git push --force origin "$BRANCH"']


def test_check_job_needs_only_report_packages(tmp_path):
    create_example_results(tmp_path)
    leaderboard(tmp_path, formats=["html", "csv", "json", "latex"])
    output = run_cli_with_packages(get_report_packages(), "leaderboard", tmp_path, "--check")
    assert "up to date" in output


def test_regenerate_job_needs_only_report_packages_and_matplotlib(tmp_path):
    assert "pip install matplotlib" in (WORKFLOW_DIRECTORY / "leaderboards.yml").read_text()
    create_example_results(tmp_path)
    # Pillow is installed as a dependency of matplotlib.
    packages = get_report_packages() | {"matplotlib", "pillow"}
    run_cli_with_packages(packages, "leaderboard", tmp_path, "--format", "html")
    leaderboard(tmp_path, check=True)
