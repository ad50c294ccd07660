"""Resolution of a name in a config to a built-in component or to a class in a user's file."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from pydantic import PlainValidator

from latentmc.settings.errors import InputError, suggest_allowed_names
from latentmc.settings.options import Component
from latentmc.settings.plugins import extract_plugin_file_path, load_plugin_object


class Registry[P: Component]:
    """A map from component names to "module:Class" targets, each imported on first use."""

    def __init__(self, base_class: type[P], package: str, /, **targets: str) -> None:
        self.base_class, self.package, self.targets = base_class, package, targets

    def build(self, spec: Any) -> P:
        """Return the component for `spec`: an instance, a name, or a name with options."""
        if isinstance(spec, self.base_class):
            return spec
        options = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
        target = options.get("name")
        if isinstance(target, type) or extract_plugin_file_path(str(target)):
            name, target = (
                (target.__name__, target)
                if isinstance(target, type)
                else (target, load_plugin_object(str(target)))
            )
            if not (isinstance(target, type) and issubclass(target, self.base_class)):
                raise InputError(f"{name} must be a subclass of {self.base_class.__name__}")
            if missing := sorted(target.__abstractmethods__):
                raise InputError(f"{name} must define {', '.join(missing)}")
            return target.model_validate(options | {"name": name})
        name = str(options.get("name", "")).strip().lower()
        if name not in self.targets:
            message = (
                f"unknown name '{options['name']}'"
                if name
                else "needs a name, as in {name: …} with a space"
            )
            raise InputError(
                f"{message}; {suggest_allowed_names(name, self.targets)}, or FILE.py:Class"
            )
        component_class: type[P] = pkgutil.resolve_name(f"{self.package}.{self.targets[name]}")
        return component_class.model_validate(options | {"name": name})


def make_registry_validator[P: Component](registry: Registry[P]) -> PlainValidator:
    """Return a pydantic annotation that builds a field's value with `registry`."""
    return PlainValidator(registry.build, json_schema_input_type=str | dict[str, Any])
