"""The config's [failover] table."""

from typing import Literal

from msgspec import Struct

from flexdriver.units import Duration


class FailoverSettings(Struct, frozen=True):
    mode: Literal["on", "observe", "off"] = "on"
    after: Duration = Duration(10)
