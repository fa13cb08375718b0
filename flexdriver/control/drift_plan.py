"""Where do Kubernetes, the agents and the storage disagree? Pure functions of a snapshot."""

from collections.abc import Mapping, Set
from typing import Literal

from msgspec import Struct

from flexdriver.control.failover.keys import quarantine_of
from flexdriver.control.failover.situation import Situation, Use

Kind = Literal["forgotten", "unmapped", "unreported", "unfinished"]

HARMLESS: Set[Kind] = {"unreported", "unfinished"}
"""Their repair is an attach that Kubernetes has asked for."""

PATIENCE: Mapping[Kind, float] = {"forgotten": 60, "unmapped": 0, "unreported": 60, "unfinished": 60}
"""For how long each must be seen. Kubernetes' own attach and detach pass through most of them."""


class Disagreement(Struct, frozen=True, order=True):
    """
    forgotten: the storage maps it to a node on which nothing uses it.
    unmapped: the node has it mounted, and the storage does not map it there.
    unreported: a pod waits for it, the storage maps it, and the Node's status does not say so.
    unfinished: a pod waits for it and the node is its recorded holder, but may not log in.
    """

    kind: Kind
    node: str
    use: Use


def disagreements(
    situation: Situation, driver: str, held: Set[Use], running: bool, can_fence: bool = True
) -> set[Disagreement]:
    """held has a Use for each PV of each volume that the node holds. running: the agent is to be believed."""
    wanted = {use for pod in situation.pods for use in situation.uses(pod)}
    waiting = {
        use
        for pod in situation.pods
        if pod.status.phase == "Pending" and not pod.metadata.deletion_timestamp
        for use in situation.uses(pod)
    }
    # The volumes of a node that is not running are failover's, with its guards, while they are listed.
    busy = wanted | (situation.mounted if running else situation.listed)
    # A pod whose claim or PV is missing from the cache may be using any of them.
    all_known = not any(map(situation.unknown_claims, situation.pods))
    found: dict[Kind, Set[Use]] = {"forgotten": held - busy if all_known else set()}
    if running:
        found["unreported"] = (held & waiting) - situation.attached
        if not can_fence:
            staying = (pod for pod in situation.pods if not pod.metadata.deletion_timestamp)
            needed = {use for pod in staying for use in situation.uses(pod)}
            found["unfinished"] = (held & needed & situation.attached) - situation.mounted
        if not quarantine_of(situation.node):  # Else the unmap was a fence, and the way back sees to it.
            found["unmapped"] = situation.mounted - situation.dead_mounts - held
    name = situation.node.name
    return {
        Disagreement(kind, name, use) for kind, uses in found.items() for use in uses if use.driver == driver
    }
