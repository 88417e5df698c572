"""Discovery of the components of installed and single-file plugins."""

import hashlib
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.metadata import entry_points
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import get_args

import pluggy

from vlbench import hookspecs
from vlbench.components.spec import Capability, ComponentKind, InputType, Spec
from vlbench.errors import (
    ConfigError,
    PluginError,
    format_error,
    suggest_closest_name,
)
from vlbench.utils.atomic_io import read_text
from vlbench.utils.progress import logger

COMPONENT_KINDS: tuple[ComponentKind, ...] = get_args(ComponentKind.__value__)

_VALID_SPEC_VALUES: Mapping[str, tuple[str, ...]] = {
    "needs": get_args(InputType.__value__),
    "uses": get_args(InputType.__value__),
    "provides": get_args(Capability.__value__),
}


@dataclass(frozen=True)
class RegistryEntry:
    """A registered component, as returned by `list_components`: its kind, `Spec` and package."""

    kind: ComponentKind
    """`"backbone"`, `"adapter"`, `"dataset"` or `"selector"`."""
    spec: Spec
    """The component's name and metadata."""
    package: str
    """The name of the distribution or plugin file that registered the component."""
    code_hash: str = ""
    """The hash of a plugin file or Python object, whose edits no version number tracks."""


class Registry:
    """The components of all installed plugins, and of the given single-file plugins.

    An installed plugin that fails to load is logged and skipped.

    Args:
        files: The paths of single-file plugins.

    Attributes:
        entries: All components, in order of discovery.
        load_errors: The error message of each skipped plugin, by entry point name.

    Raises:
        PluginError: If one of `files` cannot be loaded.
    """

    def __init__(self, files: Iterable[Path | str] = ()) -> None:
        self.entries: list[RegistryEntry] = []
        self.load_errors: dict[str, str] = {}
        self._load_installed_plugins()
        for plugin_path in dict.fromkeys(Path(file).resolve() for file in files):
            self.entries += _load_plugin_file(plugin_path)

    def _load_installed_plugins(self) -> None:
        # Memoized, since reading a distribution's name parses all of its metadata.
        package_names: dict[object, str] = {}
        # pluggy's loader would stop at the first broken plugin, and silently skip duplicate names.
        for entry_point in entry_points(group="vlbench"):
            distribution = entry_point.dist
            if distribution not in package_names:
                package_names[distribution] = (
                    distribution.name if distribution else entry_point.module
                )
            package = package_names[distribution]
            try:
                self.entries += _collect_entries(entry_point.load(), package)
            except (Exception, SystemExit) as error:
                reason = format_error(error) if isinstance(error, Exception) else "it called exit()"
                self.load_errors[entry_point.name] = reason
                logger.warning(
                    f"The plugin '{entry_point.name}' of {package} failed to load and was skipped: "
                    f"{reason}. Upgrade or uninstall {package}."
                )

    def list_entries(self, kind: ComponentKind) -> list[RegistryEntry]:
        """Return the components of `kind`, sorted by name."""
        entries = (entry for entry in self.entries if entry.kind == kind)
        return sorted(entries, key=lambda entry: entry.spec.name)

    def get_entry(self, kind: ComponentKind, name: str) -> RegistryEntry:
        """Return the component of `kind` that is registered as `name`.

        Raises:
            ConfigError: If there is no such component.
            PluginError: If several plugins register `name`.
        """
        entries = self.list_entries(kind)
        matches = [entry for entry in entries if entry.spec.name == name]
        if matches:
            return require_unique_entry(matches, f"the {kind} '{name}'")
        valid_names = [entry.spec.name for entry in entries]
        name_prefix = name.partition(":")[0]
        if name_prefix in valid_names:
            hint = f"Write parameters as {name_prefix}:KEY=VALUE."
        else:
            hint = suggest_closest_name(name, valid_names)
        raise ConfigError(f"Unknown {kind} '{name}'. {hint} See `vlbench list {kind}s`.")

    def find_entries(self, name: str) -> list[RegistryEntry]:
        """Return the components of any kind that are registered as `name`.

        Raises:
            ConfigError: If there is no such component.
            PluginError: If several plugins register `name` for the same kind.
        """
        matches = [
            self.get_entry(entry.kind, name) for entry in self.entries if entry.spec.name == name
        ]
        if matches:
            return matches
        if name in self.get_benchmarks():
            raise ConfigError(
                f"'{name}' is a benchmark, not a component. Run it with `vlbench run {name}`."
            )
        hint = suggest_closest_name(name, (entry.spec.name for entry in self.entries))
        raise ConfigError(f"Unknown component '{name}'. {hint} See `vlbench list`.")

    def get_benchmarks(self) -> dict[str, Path]:
        """Return the path of each benchmark file that a dataset bundles, by name."""
        return self._collect_dataset_resources(
            lambda spec: {path.stem: path for path in spec.benchmarks}, "benchmark"
        )

    def get_prompt_pools(self) -> dict[str, str]:
        """Return the `"module:function"` of each prompt pool that a dataset bundles, by name."""
        return self._collect_dataset_resources(lambda spec: spec.prompts, "prompt pool")

    def _collect_dataset_resources[T](
        self, get_resources: Callable[[Spec], Mapping[str, T]], resource_type: str
    ) -> dict[str, T]:
        """Merge `get_resources(spec)` over all datasets, and sort the result by name.

        Raises:
            PluginError: If two datasets register different values under one name.
        """
        resources: dict[str, T] = {}
        first_entries: dict[str, RegistryEntry] = {}
        for entry in self.list_entries("dataset"):
            for name, resource in get_resources(entry.spec).items():
                if name not in resources:
                    resources[name] = resource
                    first_entries[name] = entry
                elif resources[name] != resource:
                    conflicting_entries = [first_entries[name], entry]
                    raise _build_conflict_error(
                        conflicting_entries, f"the {resource_type} '{name}'"
                    )
        return {name: resources[name] for name in sorted(resources)}


def require_unique_entry(entries: list[RegistryEntry], description: str) -> RegistryEntry:
    """Return the only element of `entries`.

    Args:
        entries: One or more components that match a request.
        description: The request, as a noun phrase for the error message.

    Raises:
        PluginError: If `entries` has more than one element.
    """
    if len(entries) > 1:
        raise _build_conflict_error(entries, description)
    return entries[0]


def _build_conflict_error(entries: list[RegistryEntry], description: str) -> PluginError:
    packages = " and ".join(entry.package for entry in entries)
    return PluginError(
        f"{packages} both register {description}, expected exactly 1 registration. Uninstall one "
        "of these plugins, or rename its component."
    )


def validate_spec(spec: object) -> Spec:
    """Return `spec` if it is a `Spec` with a valid name, input types and capabilities.

    Raises:
        PluginError: If `spec` is not a `Spec`, or has an invalid name or field value.
    """
    if not isinstance(spec, Spec):
        raise PluginError(f"Expected a vlbench.Spec from a hook or from describe(), got {spec!r}")
    if not re.fullmatch(r"[a-z0-9][a-z0-9._+-]*", spec.name):
        raise PluginError(
            f"Spec.name must consist of lowercase letters, digits and hyphens, got '{spec.name}'"
        )
    for field_name, valid_values in _VALID_SPEC_VALUES.items():
        values = getattr(spec, field_name)
        if isinstance(values, str) or not set(values) <= set(valid_values):
            raise PluginError(
                f"The Spec '{spec.name}' has {field_name}={values!r}: expected a tuple of values "
                f"from {', '.join(valid_values)}"
            )
    return spec


def _collect_entries(plugin: object, package: str, code_hash: str = "") -> list[RegistryEntry]:
    """Call the hooks of the module `plugin`, and return an entry for each `Spec`."""
    plugin_manager = pluggy.PluginManager("vlbench")
    plugin_manager.add_hookspecs(hookspecs)
    plugin_manager.register(plugin, package)
    plugin_manager.check_pending()
    entries = [
        RegistryEntry(kind, validate_spec(spec), package, code_hash)
        for kind in COMPONENT_KINDS
        for specs in getattr(plugin_manager.hook, f"vlbench_{kind}s")()
        for spec in specs
    ]
    if not entries:
        raise PluginError(
            f"{package} registers no component, expected at least 1 Spec; decorate its hook with "
            "@vlbench.hookimpl"
        )
    return entries


def _load_plugin_file(plugin_path: Path) -> list[RegistryEntry]:
    source_code = read_text(plugin_path, PluginError)
    code_hash = hashlib.sha256(source_code.encode()).hexdigest()
    try:
        module = _execute_module(plugin_path, source_code, code_hash)
        return _collect_entries(module, plugin_path.name, code_hash)
    except Exception as error:
        raise PluginError(
            f"Cannot load the plugin {plugin_path}: {format_error(error)}. Fix the file, or "
            "install the packages that it imports."
        ) from error


def _execute_module(plugin_path: Path, source_code: str, code_hash: str) -> ModuleType:
    module_name = f"vlbench_file_{code_hash[:16]}"
    # Tracebacks read source lines through the loader, and warn if a module has none.
    loader = SourceFileLoader(module_name, str(plugin_path))
    module = module_from_spec(ModuleSpec(module_name, loader))
    module.__file__ = str(plugin_path)
    sys.modules[module_name] = module
    # An import could use stale bytecode after a quick edit, and run code that was not hashed.
    exec(compile(source_code, plugin_path, "exec"), vars(module))
    return module
