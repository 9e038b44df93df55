"""Saves a fault's step so that another process can run it again.

`keep` and `save` write a capsule, and `replayer` runs one. Between them stand the folder (`store`), the objects
(`packing`, `unpacking`, `selection`) and the user's code (`collector`, `definitions`, `program`, `edits`). A framework
adds a package `capsule` to its integration, whose module `replay` has a function `open_capsule`.
"""
