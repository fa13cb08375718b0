"""flexdriver controller"""

from pathlib import Path

import click

from flexdriver._util import logs
from flexdriver.flex.paths import DEFAULT_PLUGIN_DIR


@click.command()
@click.option(
    "--plugin-dir",
    type=click.Path(path_type=Path),
    default=DEFAULT_PLUGIN_DIR,
    show_default=True,
    help="The controller-manager's FlexVolume directory.",
)
def controller(plugin_dir: Path) -> None:
    """Attach, fail over and provision, on a master.

    \b
    Example:
      FLEXDRIVER_CONFIG=/etc/flexdriver/config.toml flexdriver controller
    """
    from flexdriver.admin.dispatch import run_task
    from flexdriver.controller.process import Controller
    from flexdriver.flex.front_end import FlexFrontEnd

    logs.log_to_stderr()
    Controller(FlexFrontEnd(plugin_dir), run_task).run()
