"""What the backends for public clouds share: tags, zones and the choice of a free slot."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from flexdriver.backends.base import Context, NewVolume
from flexdriver.backends.history import remembered
from flexdriver.errors import InputError, RefusedError
from flexdriver.files import locked
from flexdriver.names import digest

ZONE_LABEL = "topology.kubernetes.io/zone"

# Azure allows no slash in a tag's key.
INSTALLATION_TAG = "flexdriver-installation"
NAME_TAG = "flexdriver-name"
SOURCE_TAG = "flexdriver-source"


def alias_tag(name: str) -> str:
    """Return the key that holds this alias. Each has its own, so that a volume can have several."""
    return f"flexdriver-alias-{digest(name, 16)}"


def owner_tags(context: Context, name: str) -> dict[str, str]:
    return {INSTALLATION_TAG: context.installation, NAME_TAG: name}


def name_in(tags: Mapping[str, str], context: Context) -> str:
    """Return the name that this installation gave a resource; empty if it is not ours."""
    return tags.get(NAME_TAG, "") if tags.get(INSTALLATION_TAG) == context.installation else ""


def require_unowned(what: str, tags: Mapping[str, str], context: Context, name: str) -> None:
    """Raise if adopting a resource under this name would take it from another name or installation."""
    if any(tags.get(key, value) != value for key, value in owner_tags(context, name).items()):
        raise RefusedError(
            f"{what} is already the volume {tags.get(NAME_TAG)!r} "
            f"of the installation {tags.get(INSTALLATION_TAG)!r}"
        )


def zone_for(new: NewVolume, default: str) -> str:
    """Return the zone of the node, else of the class, else of the source, else the default."""
    of_node, of_class = new.topology.get(ZONE_LABEL), new.parameters.get("zone")
    if of_node and of_class and of_node != of_class:
        raise InputError(
            f"the StorageClass asks for the zone {of_class!r} and the pod's node is in {of_node}; "
            "remove the parameter zone, or use allowedTopologies"
        )
    return of_node or of_class or getattr(new.source, "topology", {}).get(ZONE_LABEL) or default


def number_parameter(new: NewVolume, key: str) -> int | None:
    if key not in new.parameters:
        return None
    if not re.fullmatch("[1-9][0-9]{0,8}", new.parameters[key]):
        raise InputError(f"the parameter {key} must be a whole number, not {new.parameters[key][:40]!r}")
    return int(new.parameters[key])


def missing_extra(library: str, extra: str) -> InputError:
    return InputError(f"this backend needs {library}; install it with: pip install 'flexdriver[{extra}]'")


class Slots:
    """Hands out a machine's LUNs or device names, the one that has been free the longest first.

    A guest can hold on to a detached disk for minutes, and the next disk in its slot then hangs or is
    taken for the old one.
    """

    def __init__(self, context: Context, machine: str) -> None:
        self._machine = machine
        self._file: Path = context.state_dir / "slots-v1" / f"{digest(machine, 32)}.json"

    def take(self, candidates: Sequence[str], in_use: Collection[str]) -> str | None:
        with self._history() as history:
            self._touch(history, sorted(in_use))
            age = {slot: index for index, slot in enumerate(history)}
            free = [slot for slot in candidates if slot not in in_use]
            chosen = min(free, key=lambda slot: age.get(slot, -1), default=None)
            self._touch(history, [chosen] if chosen else [])
        return chosen

    def free(self, slot: str) -> None:
        with self._history() as history:
            self._touch(history, [slot])

    @staticmethod
    def _touch(history: list[str], slots: list[str]) -> None:
        history[:] = [slot for slot in history if slot not in slots] + slots

    @contextmanager
    def _history(self) -> Iterator[list[str]]:
        with (
            locked(self._file.with_suffix(".lock"), f"the slots of {self._machine}"),
            remembered(self._file, list[str]) as history,
        ):
            yield history
