"""A lab that outlasts a test run, for development: `python -m tests.lab.keep --help`."""

import os
import signal

import click

from tests.lab.driver_cluster import DriverCluster

lab_option = click.option("--lab", envvar="LAB", required=True, help="The folder that `up` printed.")


@click.group()
def main():
    """With LAB set to a kept lab's folder, tests/e2e/cluster/ uses that lab and starts none."""


@main.command()
@click.option("--workers", default=2)
@click.option("--masters", default=1)
@click.option("--config", default="", help="More TOML for the driver.")
@click.option(
    "--front-end", "front_ends", multiple=True, default=["flexvolume"], help="Or csi; may be repeated."
)
def up(workers, masters, config, front_ends):
    """Start a lab with flexdriver installed. It lasts until this process ends."""
    with DriverCluster.start(workers, masters, extra_config=config, front_ends=front_ends) as cluster:
        click.echo(f"export LAB={cluster.folder}  # kill {os.getpid()} removes it")
        signal.pause()


@main.command()
@lab_option
def push(lab):
    """Upgrade the lab to the working tree's source and manifests."""
    DriverCluster(lab).install()


@main.command()
@lab_option
def report(lab):
    """Show the driver's logs, the pods and the events."""
    click.echo(DriverCluster(lab).report())


@main.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@lab_option
@click.argument("machine")
@click.argument("command", nargs=-1, required=True)
def on(lab, machine, command):
    """Run a command on a machine, such as: on api kubectl get pods -A"""
    cluster = DriverCluster(lab)
    target = {"api": cluster.api, **cluster.nodes}[machine]
    argv = target.command(*command, env={"KUBECONFIG": "/etc/kubernetes/admin.conf"})
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    main()
