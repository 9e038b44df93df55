"""Makes the report that may leave the data's owner (docs/sharing.md), and runs that keep nothing else."""
