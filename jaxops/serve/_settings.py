"""What the operator decides."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Self


@dataclasses.dataclass(frozen=True)
class Settings:
    """Each is the flag of `jaxops serve` that has its name."""

    hostname: str
    port: int
    api_key: str | None = dataclasses.field(repr=False)
    cors_allow_origin: Sequence[str] | None
    payload_limit: int
    max_concurrent_requests: int
    max_client_batch_size: int
    auto_truncate: bool
    default_prompt_name: str | None
    default_prompt: str | None

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> Self:
        return cls(*(getattr(options, field.name) for field in dataclasses.fields(cls)))
