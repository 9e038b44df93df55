"""Names the folders that tests read from."""

from pathlib import Path

HELPERS = Path(__file__).parent
ROOT = HELPERS.parents[1]
STORED = ROOT / "tests/stored"  # what the first release wrote, which must never be regenerated
