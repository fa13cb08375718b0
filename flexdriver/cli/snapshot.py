"""flexdriver snapshot"""

import click

from flexdriver.admin.volumes import CreateSnapshot, DeleteSnapshot, ListSnapshots
from flexdriver.cli.common import json_option, perform, print_json, print_table
from flexdriver.units import format_size


@click.group()
def snapshot() -> None:
    """Create, list and delete snapshots.

    \b
    Example:
      flexdriver snapshot create demo demo-monday
      flexdriver volume create demo-restored --from demo-monday
    """


@snapshot.command()
@click.argument("volume")
@click.argument("name")
@json_option
def create(volume: str, name: str, as_json: bool) -> None:
    """Take a crash-consistent snapshot of a volume.

    \b
    Example:
      flexdriver snapshot create demo demo-monday
    """
    taken = perform(CreateSnapshot(volume, name), f"Taking {name}")
    if as_json:
        print_json(taken)
    else:
        click.echo(f"{taken.name} is a snapshot of {taken.volume}.")


@snapshot.command("list")
@json_option
def list_snapshots(as_json: bool) -> None:
    """List this installation's snapshots.

    \b
    Example:
      flexdriver snapshot list
    """
    found = perform(ListSnapshots(), "Asking the storage")
    if as_json:
        print_json(found)
    else:
        rows = ([each.name, each.volume or "-", format_size(each.size), each.id] for each in found)
        print_table(["NAME", "VOLUME", "SIZE", "ID"], rows)


@snapshot.command()
@click.argument("name")
@json_option
def delete(name: str, as_json: bool) -> None:
    """Delete a snapshot.

    \b
    Example:
      flexdriver snapshot delete demo-monday
    """
    existed = perform(DeleteSnapshot(name), f"Deleting {name}")
    if as_json:
        print_json({"name": name, "existed": existed})
    else:
        click.echo(f"Deleted {name}." if existed else f"There is no snapshot {name}.")
