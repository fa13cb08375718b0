"""What the controller tells a node about a volume. Kubernetes stores both, so the keys never change."""

from flexdriver.locator import Locator

LOCATOR = "locator"


def publish_context(locator: Locator) -> dict[str, str]:
    return {LOCATOR: str(locator)}


def volume_context(mkfs_options: str) -> dict[str, str]:
    return {"mkfsOptions": mkfs_options} if mkfs_options else {}
