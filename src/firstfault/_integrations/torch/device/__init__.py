"""Checks steps on a GPU, where a healthy one must never wait: values are measured there, and read one step late.

`cuda` and `kernel` hold all that only a GPU runs. FIRSTFAULT_DEVICE_PATH=1 sends CPU tensors through the rest.
"""
