"""Checks steps on a GPU. Values are measured there, and a healthy step waits for them once at most.

All that only a GPU runs is in `_numeric.device`. FIRSTFAULT_DEVICE_PATH=1 sends CPU tensors through the rest.
"""
