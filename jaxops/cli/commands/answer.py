"""`jaxops answer`."""

from jaxops.cli.jobs import Job, command_for

_ANSWER = {"answer": str, "score": float, "start": int, "end": int}

JOB = Job("QuestionAnswerer", fields=lambda *_: {"answer": _ANSWER}, texts=(2,), first="question")
COMMAND = command_for(JOB, "the span of each text that answers a question")
