"""Plays the named scenes on the backend in KERAS_BACKEND, and prints what went wrong in each as JSON."""

import importlib
import json
import os
import sys
import traceback


def play(name):
    module, function = name.split(".")
    try:
        getattr(importlib.import_module(module), function)()
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    if os.environ["KERAS_BACKEND"] != "tensorflow":
        sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it
    print(json.dumps(dict(zip(sys.argv[1:], map(play, sys.argv[1:]), strict=True))))
