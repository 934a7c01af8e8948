"""`jaxops describe`."""

from jaxops._describe import describe
from jaxops.cli.arguments import Command

COMMAND = Command("what is installed, and which kernels will run", lambda _: describe())
