"""Reads records from files as people save them, and writes them out with their results."""
