"""flexdriver volume"""

import click

from flexdriver.admin.volumes import (
    AdoptVolume,
    CreateVolume,
    DeleteVolume,
    ExpandVolume,
    ListVolumes,
    VolumeRow,
)
from flexdriver.cli.common import json_option, perform, print_json, print_table
from flexdriver.errors import InputError
from flexdriver.units import format_size, parse_size


@click.group()
def volume() -> None:
    """Create, list, grow, adopt and delete volumes.

    \b
    Example:
      flexdriver volume create demo --size 1Gi
    """


@volume.command()
@click.argument("name")
@click.option("--size", metavar="SIZE", help="Such as 10Gi. Rounded up to what the storage allows.")
@click.option("--from", "source", metavar="SOURCE", help="Copy this volume or snapshot.")
@click.option("--parameter", "-p", multiple=True, metavar="KEY=VALUE", help="As in a StorageClass.")
@click.option(
    "--topology", multiple=True, metavar="LABEL=VALUE", help="A label of the nodes that must reach it."
)
@json_option
def create(
    name: str,
    size: str | None,
    source: str | None,
    parameter: tuple[str, ...],
    topology: tuple[str, ...],
    as_json: bool,
) -> None:
    """Create a volume, empty or as a copy.

    \b
    Example:
      flexdriver volume create demo --size 1Gi
      flexdriver volume create demo-copy --from demo
    """
    wanted = None if size is None else parse_size(size)
    operation = CreateVolume(name, wanted, source, _pairs(parameter), _pairs(topology))
    _show(perform(operation, f"Creating {name}"), as_json)


@volume.command("list")
@json_option
def list_volumes(as_json: bool) -> None:
    """List this installation's volumes and who holds them.

    \b
    Example:
      flexdriver volume list
    """
    rows = perform(ListVolumes(), "Asking the storage")
    if as_json:
        print_json(rows)
    else:
        cells = (
            [row.name, format_size(row.size), ", ".join(row.holders) or "-", row.backend, row.id]
            for row in rows
        )
        print_table(["NAME", "SIZE", "HOLDER", "BACKEND", "ID"], cells)


@volume.command()
@click.argument("name")
@click.option("--size", metavar="SIZE", required=True, help="The new size, such as 20Gi.")
@json_option
def expand(name: str, size: str, as_json: bool) -> None:
    """Grow a volume on the storage. To grow its file system too, edit its claim instead.

    \b
    Example:
      flexdriver volume expand demo --size 2Gi
    """
    _show(perform(ExpandVolume(name, parse_size(size)), f"Growing {name}"), as_json)


@volume.command()
@click.argument("reference")
@click.argument("name")
@json_option
def adopt(reference: str, name: str, as_json: bool) -> None:
    """Bring an existing volume under this installation. It is never formatted.

    REFERENCE is the storage's own name or id for it, and NAME the name of the PV that will use it.

    \b
    Example:
      flexdriver volume adopt oracle_data_01 orders
    """
    _show(perform(AdoptVolume(reference, name), f"Adopting {reference}"), as_json)


@volume.command()
@click.argument("name")
@json_option
def delete(name: str, as_json: bool) -> None:
    """Delete a volume and its data, unless it is attached or has a PV.

    \b
    Example:
      flexdriver volume delete demo
    """
    existed = perform(DeleteVolume(name), f"Deleting {name}")
    if as_json:
        print_json({"name": name, "existed": existed})
    else:
        click.echo(f"Deleted {name}." if existed else f"There is no volume {name}.")


def _pairs(given: tuple[str, ...]) -> dict[str, str]:
    for text in given:
        if "=" not in text:
            raise InputError(f"{text!r} is not of the form KEY=VALUE")
    return dict(text.split("=", 1) for text in given)


def _show(row: VolumeRow, as_json: bool) -> None:
    if as_json:
        print_json(row)
    else:
        click.echo(f"{row.name} has {format_size(row.size)}; its PV's driver is {row.driver}.")
