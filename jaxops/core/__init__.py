"""Turns a spec and a portable function into a JAX primitive. Names no op, and is not public."""
