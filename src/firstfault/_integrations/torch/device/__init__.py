"""Checks steps on a GPU, where a healthy one must never wait: values are measured there, and read one step late.

All that only a GPU runs is in `_numeric.device`. FIRSTFAULT_DEVICE_PATH=1 sends CPU tensors through the rest.
"""
