"""What doctor and explain report."""

from typing import Literal

from msgspec import Struct

Level = Literal["ok", "warning", "error"]


class Finding(Struct, frozen=True):
    level: Level
    subject: str
    message: str
    remedy: str = ""
