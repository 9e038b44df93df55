"""A fault's step, saved so that another process can run it again.

`save` writes a capsule and `rerun` replays one. Between them stand the folder (`store`), what is run (`scenes`), the
objects (`packing`, `unpacking`, `arrays`) and the user's code (`definitions`, `program`, `edits`, `rebuild`).
"""
