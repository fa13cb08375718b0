"""flexdriver uninstall-check"""

import click

from flexdriver.config import load_config
from flexdriver.errors import RefusedError
from flexdriver.node.sweep import attached


@click.command("uninstall-check")
def uninstall_check() -> None:
    """Fail while this machine has volumes attached.

    \b
    Example:
      flexdriver uninstall-check
    """
    if names := attached(load_config().state_dir):
        raise RefusedError(
            f"these volumes are still attached here: {', '.join(names)}; drain this node first"
        )
    click.echo("No volume is attached to this machine.")
