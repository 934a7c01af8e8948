"""For tests that start Python again."""

import os
import sys


def child_environment(**variables):
    """In which it imports what this process does, from any folder."""
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    return os.environ | {"PYTHONPATH": paths} | variables
