"""PyTorch's part of a capsule: what is run (`scenes`), its tensors and modules, and edits of their constructors."""
