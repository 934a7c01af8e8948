"""From files to a config and parameters, and back."""
