"""`jaxops tag`."""

from jaxops.cli.jobs import Job, command_for

_ENTITY = {"entity_group": str, "word": str, "score": float, "start": int, "end": int}

JOB = Job("EntityTagger", fields=lambda *_: {"entities": [_ENTITY]})
COMMAND = command_for(JOB, "named entities")
