"""`jaxops rerank`."""

from jaxops.cli.jobs import Job, command_for

JOB = Job("Reranker", fields=lambda *_: {"score": float}, texts=(2,), first="query")
COMMAND = command_for(JOB, "how well each text answers a query")
