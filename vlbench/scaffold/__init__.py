"""Generation of a new plugin package from templates."""

import importlib.util
import re
from os import PathLike
from pathlib import Path

import jinja2

from vlbench.components.spec import ComponentKind
from vlbench.errors import ConfigError, OutputError, suggest_closest_name
from vlbench.registry.discovery import COMPONENT_KINDS, Registry
from vlbench.utils.atomic_io import write_bytes

_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")


def new_plugin(name: str, kind: ComponentKind, parent: str | PathLike[str] = ".") -> Path:
    """Generate an installable plugin package with an example component, a test and a CI workflow.

    Args:
        name: The name of the new directory. Converted to lowercase, with hyphens for underscores,
            it is also the name of the component.
        kind: `"backbone"`, `"adapter"`, `"dataset"` or `"selector"`.
        parent: The directory in which to create the package.

    Returns:
        The package directory, `parent/name`.

    Raises:
        ConfigError: If `kind` is unknown, or `name` is invalid or used by an installed plugin.
        OutputError: If `parent/name` exists and is not an empty directory, or is not writable.
    """
    if kind not in COMPONENT_KINDS:
        hint = suggest_closest_name(kind, COMPONENT_KINDS)
        raise ConfigError(f"Unknown component kind '{kind}'. {hint}")
    directory = Path(parent, name)
    if not _NAME_PATTERN.fullmatch(directory.name):
        raise ConfigError(
            f"Invalid plugin name '{name}': it must start with a letter, and consist of letters "
            "and digits separated by single hyphens or underscores, as in my-method."
        )
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise OutputError(
            f"{directory} already exists and is not an empty directory. Choose another plugin name."
        )
    component_name = directory.name.lower().replace("_", "-")
    name_words = component_name.removeprefix("vlbench-").split("-")
    module_name = "_".join(["vlbench", *name_words])
    registered_names = {entry.spec.name for entry in Registry().list_entries(kind)}
    if component_name in registered_names or importlib.util.find_spec(module_name):
        raise ConfigError(
            f"The name '{component_name}' is already used by an installed {kind} or plugin "
            "package. Choose another plugin name."
        )
    class_name = "".join(word.capitalize() for word in [*name_words, kind])
    if not class_name.isidentifier():  # As for "vlbench-3d".
        class_name = f"My{class_name}"
    _render_package(directory, kind, component_name, module_name, class_name)
    return directory


def _render_package(
    directory: Path, kind: ComponentKind, component_name: str, module_name: str, class_name: str
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    template_names_by_path = {
        "pyproject.toml": "pyproject.toml.jinja",
        "README.md": "README.md.jinja",
        f"src/{module_name}/__init__.py": "hooks.py.jinja",
        f"src/{module_name}/{kind}.py": f"{kind}.py.jinja",
        f"tests/test_{kind}.py": "test.py.jinja",
        ".github/workflows/tests.yml": "workflow.yml.jinja",
    }
    for relative_path, template_name in template_names_by_path.items():
        content = environment.get_template(template_name).render(
            kind=kind,
            component_name=component_name,
            module_name=module_name,
            package_name=module_name.replace("_", "-"),
            class_name=class_name,
        )
        write_bytes(directory / relative_path, content.encode())
    write_bytes(directory / "src" / module_name / "py.typed", b"")
