"""A fault's step, saved so that another process can run it again. Each adapter adds what its framework needs.

`keep` and `save` write a capsule, and `rerun` replays one. Between them stand the folder (`store`), the objects
(`packing`, `unpacking`) and the user's code (`survey`, `definitions`, `program`, `edits`).
"""
