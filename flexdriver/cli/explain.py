"""flexdriver explain"""

from datetime import UTC, datetime

import click

from flexdriver.cli.common import cluster_api, json_option, plain, print_json, waiting
from flexdriver.diagnosis.explain import look_up, obstacles, title
from flexdriver.diagnosis.picture import take_picture
from flexdriver.units import format_duration


@click.command()
@click.argument("reference", metavar="POD|CLAIM|PV")
@click.option("--namespace", "-n", metavar="NAME", help="By default, the kubeconfig's.")
@json_option
def explain(reference: str, namespace: str | None, as_json: bool) -> None:
    """Say why a pod, a claim or a PV is stuck, and what mends it.

    Exits 1 if something is in the way. Write pod/NAME, pvc/NAME or pv/NAME where names repeat.

    \b
    Example:
      kubectl flexdriver explain -n shop postgres-0
    """
    api = cluster_api()
    with waiting("Reading the cluster and the storage"):
        picture = take_picture(api)
    subject = look_up(picture, reference, namespace or api.namespace)
    found = obstacles(picture, subject)
    if picture.silence:
        click.echo(f"Warning: the storage was not asked: {picture.silence}", err=True)
    if as_json:
        print_json(found)
    elif not found:
        click.echo(f"Nothing is wrong with the volumes of the {title(subject)}.")
    for each in [] if as_json else found:
        waited = max((datetime.now(UTC) - each.since).total_seconds(), 0) if each.since else 0
        since = f" since {each.since:%Y-%m-%d %H:%M:%S %Z} ({format_duration(waited)})" if each.since else ""
        click.echo(f"The {each.subject} is stuck at the step '{each.step}'{since}.")
        click.echo(f"  Why: {plain(each.cause)}\n  Fix: {plain(each.remedy)}")
    raise SystemExit(bool(found))
