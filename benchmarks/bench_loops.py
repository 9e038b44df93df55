"""Loops of many small operations, or of small writes to large tables, watched against unwatched.

The programs are in loops/. Each runs at a usual size and at ten times that, where a cost that grows faster than the
work shows. Names on the command line select programs.
"""

from programs import compare

if __name__ == "__main__":
    print("Loops of small operations")
    compare("loops", sizes=(1, 10), seconds=4, median=1.10, worst=1.20)
