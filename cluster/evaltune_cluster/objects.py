"""Moves objects that plain pickling cannot: the user's functions, and large values that workers share."""

import io
import pickle
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, NamedTuple

from evaltune_cluster.private_api import cloudpickle


class Packed(NamedTuple):
    data: bytes
    # The content of its arrays, which the workers of a node read in place from Ray's object store.
    buffers: list[Any]


def pack(value: Any, name_of: Callable[[Any], Any] = lambda _: None) -> Packed:
    """An object for which `name_of` gives a name is left out, because the receiver has it."""
    import numpy as np

    data, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = cloudpickle().CloudPickler(data, protocol=5, buffer_callback=buffers.append)
    pickler.persistent_id = name_of
    pickler.dump(value)
    return Packed(data.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])


def unpack(packed: Packed, named: Callable[[Any], Any] = lambda _: None) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(packed.data), buffers=packed.buffers)
    unpickler.persistent_load = named  # type: ignore[method-assign]
    return unpickler.load()


def from_store(reference: Packed) -> Packed:
    """What `Pool.store` was given. It blocks."""
    import ray

    return Packed(*ray.get(unpack(reference)))


def make_sendable(function: object, modules: Collection[ModuleType]) -> str | None:
    """From now on `modules` are pickled whole, for workers that cannot import them. Says why that fails, if it does."""
    for module in modules:
        cloudpickle().register_pickle_by_value(module)
    try:
        cloudpickle().dumps(function)
    except Exception as error:
        for module in modules:
            cloudpickle().unregister_pickle_by_value(module)
        # A worker that imports the module makes its own clients and locks.
        return make_sendable(function, ()) if modules else str(error)
    return None
