"""Texts of mixed length, packed into batches and run."""
