"""The training loops of libraries from PyPI, watched against unwatched, on synthetic data.

The programs are in libraries/. `make bench` installs what the development environment lacks in build/libraries. Names
on the command line select programs.
"""

from programs import compare

if __name__ == "__main__":
    print("Libraries")
    compare("libraries", sizes=(1,), seconds=8, median=1.05)
