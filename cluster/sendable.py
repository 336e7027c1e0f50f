"""Makes a function fit to travel to workers that cannot import the module that it was written in."""

from collections.abc import Collection
from types import ModuleType


def make_sendable(function: object, modules: Collection[ModuleType]) -> str | None:
    """From now on `modules` are pickled whole, and not by name. Returns why that fails, if it does."""
    from ray import cloudpickle

    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        cloudpickle.dumps(function)
    except Exception as error:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
        # A worker that imports the module makes its own clients and locks.
        return make_sendable(function, ()) if modules else str(error)
    return None
