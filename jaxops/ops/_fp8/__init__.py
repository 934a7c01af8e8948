"""The ops of a layer whose GEMMs take e4m3. Each writes the next one's operand."""

# Importing a module registers its ops.
from jaxops.ops._fp8 import attention, dense, ending, norms, pre_norm  # noqa: F401
