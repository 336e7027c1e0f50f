"""What evaltune_cluster/private_api.py assumes of Ray. A failure names what the installed version has changed."""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
import ray

from evaltune_cluster import private_api

VERSION = tuple(map(int, ray.__version__.split(".")[:2]))
CHANGED = f"Ray {ray.__version__} has changed this. Adapt evaltune_cluster/private_api.py."
PARAMETERS = (
    "num_cpus num_gpus resources object_store_memory temp_dir "
    "include_dashboard include_log_monitor no_monitor _system_config"
)
# What is called, with the parameters that it is given by name.
CALLED = {
    "_private.node:Node": "head shutdown_at_exit spawn_reaper ray_init_cluster",
    "_private.node:Node.is_head": "",
    "_private.parameter:RayParams": PARAMETERS,
    "_private.services:canonicalize_bootstrap_address": "",
    "_raylet:GcsClient": "",
    "cloudpickle:CloudPickler": "",
    "cloudpickle:register_pickle_by_value": "",
    "cloudpickle:unregister_pickle_by_value": "",
}
if VERSION >= (2, 52):
    CALLED |= {"_raylet:Config.initialize": "", "_raylet:AuthenticationTokenLoader.reset_cache": ""}
# What is replaced or set would silently do nothing if Ray stopped reading it. By the file that must read it.
READ = [
    ("_private/node.py", r"self\.start_api_server\("),
    ("_private/services.py", r"utils\.(get_dashboard_dependency_error|check_dashboard_dependencies_installed)\("),
    ("_private/services.py", r"ray_constants\.ENABLE_RAY_CLUSTER"),
    ("_private/worker.py", r"target=listen_error_messages"),
    ("_private/worker.py", r"global _global_node"),
    ("_private/ray_constants.py", r"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"),
    ("_private/runtime_env/constants.py", private_api.JOB_VARIABLE),
    ("dashboard/modules/job/job_supervisor.py", private_api.JOB_VARIABLE),
]
if VERSION >= (2, 47):
    READ.append(("_private/worker.py", r"ray_constants\.RAY_ENABLE_UV_RUN_RUNTIME_ENV"))


@pytest.mark.parametrize(("name", "parameters"), CALLED.items())
def test_what_is_called_is_there(name, parameters):
    module, _, path = name.partition(":")
    try:
        found = functools.reduce(getattr, path.split("."), importlib.import_module(f"ray.{module}"))
    except (ImportError, AttributeError):
        pytest.fail(CHANGED)
    assert callable(found), CHANGED
    assert not parameters or set(parameters.split()) <= set(inspect.signature(found).parameters), CHANGED


@pytest.mark.parametrize(("file", "pattern"), READ)
def test_what_is_replaced_is_still_read(file, pattern):
    path = Path(ray.__file__).parent / file
    assert path.exists() and re.search(pattern, path.read_text()), CHANGED


def test_no_other_file_uses_rays_private_names():
    for path in Path(private_api.__file__).parent.glob("*.py"):
        uses = [
            ast.unparse(node)
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Import | ast.ImportFrom | ast.Attribute)
        ]
        private = [use for use in uses if re.search(r"(\b|_)ray(\.\w+)*(\.| import )(_[a-z]|cloudpickle)", use)]
        assert bool(private) == (path.name == "private_api.py"), (path.name, private)
