"""Defers imports that libraries make for features Crucible does not use, to reduce start-up time."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any


def defer_imports(*module_names: str) -> None:
    """Install stubs that import each module when one of its attributes is first called.

    Every attribute that is imported from a deferred module must be callable.
    """
    for name in module_names:
        sys.modules.setdefault(name, _DeferredModule(name))


class _DeferredModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(self._call_attribute, name)

    def _call_attribute(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)(*args, **kwargs)
