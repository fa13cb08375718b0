"""The names by which storage and the cluster know this machine."""

from pathlib import Path

from flexdriver.node.transports.fc import port_names as wwpns
from flexdriver.node.transports.iscsi import initiator_names as iqns

__all__ = ["boot_id", "iqns", "wwpns"]


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
