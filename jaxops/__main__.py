"""`python -m jaxops` is the `jaxops` command."""

import sys

from jaxops.cli import main

sys.exit(main())
