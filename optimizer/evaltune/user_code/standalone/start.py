"""The script that a child process runs. Any Python can parse it, so that one that is too old can say so."""

import importlib
import json
import os
import sys
import types

if __name__ == "__main__":
    if sys.version_info[:2] < (3, 9):  # noqa: UP036
        refusal = "it is Python " + sys.version.split()[0] + ", and 3.9 or later is needed"
        print(json.dumps([0, {"unusable": refusal}, []]))
        sys.exit()
    here = os.path.dirname(__file__)
    # Python puts the script's folder first, where its config.py would hide the user's.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.realpath(here)]
    package = sys.modules["_evaltune"] = types.ModuleType("_evaltune")
    package.__path__ = [here]
    importlib.import_module("_evaltune.serve").main()
