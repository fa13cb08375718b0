"""What doctor and explain report."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    level: Literal["ok", "warning", "error"]
    subject: str
    message: str
    remedy: str = ""
