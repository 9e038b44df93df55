"""What `firstfault scan` reads. Each format is one module with a `check(job)`, listed in formats.py."""
