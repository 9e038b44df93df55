"""Holds what every other layer needs: errors, settings, the terminal, Linux, findings and their wording."""

import os

VERSION = "0.1.0"
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
