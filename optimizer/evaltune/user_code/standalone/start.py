"""The script that a child process runs."""

import importlib
import os
import sys
import types

if __name__ == "__main__":
    package = sys.modules["_evaltune"] = types.ModuleType("_evaltune")
    package.__path__ = [os.path.dirname(__file__)]
    importlib.import_module("_evaltune.serve").main()
