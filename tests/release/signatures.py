"""What a caller can see of a Python name."""

import importlib
import inspect

from tests.release.cases import NAMES


def signatures():
    """The parameters of each released function, class and public method. An attribute has None."""
    found = {}
    for module, names in NAMES.items():
        for name in names:
            thing = getattr(importlib.import_module(f"backends.{module}"), name)
            is_made_by_hand = not (inspect.isclass(thing) and issubclass(thing, Exception))
            found[f"{module}.{name}"] = _parameters(thing) if is_made_by_hand else None
            for member in _own_members(thing):
                value = inspect.getattr_static(thing, member)
                is_method = inspect.isfunction(value) or isinstance(value, classmethod)
                found[f"{module}.{name}.{member}"] = _parameters(getattr(thing, member)) if is_method else None
    return found


def _own_members(thing):
    classes = [each for each in getattr(thing, "__mro__", ()) if each.__module__.startswith("backends")]
    return {name for each in classes for name in vars(each) if name == "__call__" or not name.startswith("_")}


def _parameters(function):
    return [
        {"name": each.name, "by_position": each.kind < each.VAR_POSITIONAL, "is_required": _is_required(each)}
        for each in inspect.signature(function).parameters.values()
    ]


def _is_required(parameter):
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic
