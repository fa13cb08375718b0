"""flexdriver config"""

import click

from flexdriver.cli.common import json_option, print_json
from flexdriver.config import config_path, load_config
from flexdriver.controller.config_check import check_config
from flexdriver.errors import InputError


@click.group()
def config() -> None:
    """Check the config file.

    \b
    Example:
      FLEXDRIVER_CONFIG=config.toml flexdriver config check
    """


@config.command()
@click.option("--cluster", is_flag=True, help="Also require a [cluster] table.")
@json_option
def check(cluster: bool, as_json: bool) -> None:
    """Check every key and value, without contacting anything.

    \b
    Example:
      FLEXDRIVER_CONFIG=config.toml flexdriver config check --cluster
    """
    try:
        checked, warnings = check_config(cluster)
    except InputError as error:
        if not as_json:
            raise
        print_json({"ok": False, "error": str(error), "warnings": [], "drivers": []})
        raise SystemExit(1) from None
    names = [backend.driver for backend in checked.all_backends()]
    if as_json:
        print_json({"ok": True, "error": None, "warnings": warnings, "drivers": names})
        return
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)
    click.echo(f"{config_path() or 'The default config'} is valid; drivers: {', '.join(names)}")


@config.command()
def drivers() -> None:
    """Print the driver name of each backend.

    \b
    Example:
      flexdriver config drivers
    """
    for backend in load_config().all_backends():
        click.echo(backend.driver)
