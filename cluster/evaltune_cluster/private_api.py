"""Every use of Ray that its makers do not promise to keep. tests/cluster/test_private_api.py checks each one.

Importing this module does not import Ray.
"""

import contextlib
import ctypes
import importlib
import os
import signal
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

T = TypeVar("T")

# Ray's job supervisor sets it for the command that it starts.
JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
NODE_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # the user's code keeps its GPUs
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # the same, for older versions
}
# Ray reads these from the environment when it is imported, which may have happened already.
DRIVER_CONSTANTS = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,  # it would take over SIGTERM
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,  # `uv run` would upload the working directory, `.env` and all
}
LOOPBACK_CONSTANTS = {"ENABLE_RAY_CLUSTER": False}


def start_node(cpus: int, object_store_bytes: int, folder: str) -> Any:
    """A head node that contacts no outside address. Keep the result for as long as the node is needed."""
    from ray._private import node, parameter, utils

    class PrivateNode(node.Node):  # type: ignore[misc]
        def start_api_server(self, **_: Any) -> None:
            """Start no dashboard process: even when disabled, it calls cloud metadata addresses."""

    # This puts the node's agent in its minimal mode, which starts faster and serves no metrics.
    utils.get_dashboard_dependency_error = ImportError
    utils.check_dashboard_dependencies_installed = lambda: False  # its name in older versions
    parameters = parameter.RayParams(
        num_cpus=cpus,
        num_gpus=0,
        resources={"TPU": 0},  # Ray would ask a cloud metadata address about a device that looks like one.
        object_store_memory=object_store_bytes,
        temp_dir=folder,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        _system_config={
            "enable_metrics_collection": False,
            "task_events_report_interval_ms": 0,
            # Ray would kill workers when other programs fill the machine's memory.
            "memory_monitor_refresh_ms": 0,
            # The actors' processes start while the driver connects.
            "enable_worker_prestart": True,
        },
    )
    return PrivateNode(parameters, head=True, shutdown_at_exit=False, spawn_reaper=True, ray_init_cluster=True)


def started_here() -> bool | None:
    """Whether this process started the Ray that it is connected to. None under Ray Client."""
    from ray._private import worker

    return None if worker._global_node is None else bool(worker._global_node.is_head())


def head_address(address: str) -> str:
    """HOST:PORT, also for `auto`."""
    from ray._private import services

    return str(services.canonicalize_bootstrap_address(address))


def has_node_here(head: str, timeout: float) -> bool:
    nodes = importlib.import_module("ray._raylet").GcsClient(head).get_all_node_info(timeout=timeout).values()
    return any(node.state == node.ALIVE and os.path.exists(node.raylet_socket_name) for node in nodes)


def reload_token() -> bool:
    """Ray reads its authentication settings once, and keeps them. False if this version has no tokens."""
    native = importlib.import_module("ray._raylet")
    if supported := hasattr(native, "AuthenticationTokenLoader"):
        native.Config.initialize("")
        native.AuthenticationTokenLoader.instance().reset_cache()
    return supported


def constants(values: Mapping[str, bool]) -> contextlib.AbstractContextManager[None]:
    from ray._private import ray_constants

    return overridden(vars(ray_constants), values)


def no_error_listener() -> contextlib.AbstractContextManager[None]:
    """For `ray.init`, whose listener prints to stdout, which is for results. The pool reports lost workers itself."""
    from ray._private import worker

    return overridden(vars(worker), {"listen_error_messages": lambda *_: None})


def cloudpickle() -> Any:
    from ray import cloudpickle

    return cloudpickle


@contextlib.contextmanager
def sigterm_kept() -> Iterator[None]:
    """Older versions replace the handler from C++. Python's `signal` could put it back only on the main thread."""
    libc, handler = ctypes.CDLL(None), ctypes.create_string_buffer(512)
    libc.sigaction(signal.SIGTERM, None, handler)
    try:
        yield
    finally:
        libc.sigaction(signal.SIGTERM, handler, None)


@contextlib.contextmanager
def overridden(settings: MutableMapping[str, T], values: Mapping[str, T]) -> Iterator[None]:
    before = {name: settings[name] for name in values if name in settings}
    settings.update(values)
    try:
        yield
    finally:
        for name in values:
            settings.pop(name, None)
        settings.update(before)
