"""The alerts and the dashboard's queries, under Prometheus' own promtool."""

import json

import pytest
import yaml

from tests.lab import tools

FOLDER = tools.REPOSITORY / "daemonset/monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["spec"]
ALERTS = {rule["alert"].removeprefix("Flexdriver"): rule for rule in RULES["groups"][0]["rules"]}
# A value a minute. Every series is of the controller "a".
HEALTHY = {
    "acting": "1x120",
    "ready": "1x120",
    "config_valid": "1x120",
    "failover_last_step_timestamp_seconds": "0+60x120",
    'storage_readable{backend="san"}': "1x120",
    'calls_total{backend="san",call="attach",status="Success"}': "0+5x120",
}
# The alert, the series that sets it off, its values, and the minute from which it fires.
FAULTS = [
    ("NoController", "acting", "0x120", 3),
    ("Blind", "failover_last_step_timestamp_seconds", "0x120", 5),
    ("NotReady", "ready", "0x120", 3),
    ("FenceFailing", "failover_failing", "1x120", 2),
    ("FailoverHeld", 'failover_held{reason="majority"}', "1x120", 2),
    ("SeveralHolders", 'volumes_with_several_holders{backend="san"}', "1x120", 3),
    ("StorageDisagrees", 'nodes_disputed{backend="san"}', "1x120", 2),
    ("DriftStopped", 'drift_stopped{backend="san"}', "4x120", 5),
    ("StorageUnreadable", 'storage_readable{backend="san"}', "0x120", 5),
    ("PodLeftAlone", "pods_left_alone", "1x120", 5),
    ("PodAtRisk", "pods_at_risk", "2x120", 30),
    ("UnreadableObject", 'unreadable_objects{kind="Pod"}', "1x120", 5),
    ("LongQuarantine", "nodes_quarantined", "1x120", 60),
    ("NodeNeverProbed", "nodes_unprobed", "1x120", 15),
    ("CallsFailing", 'calls_total{backend="san",call="attach",status="Failure"}', "0+1x120", 16),
    ("ReconcileFailing", 'reconciles_failing{service="grower"}', "1x120", 30),
    ("ConfigInvalid", "config_valid", "0x120", 5),
]
AT_REST = {series: "0x120" for _, series, _, _ in FAULTS} | HEALTHY


@pytest.fixture
def expect(tmp_path):
    def expect(changes, firing):
        """firing has the alerts that fire at each of some minutes."""
        inputs = [
            {"series": _of_a(f"flexdriver_{series}"), "values": values}
            for series, values in (AT_REST | changes).items()
        ]
        checks = [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": f"{minute}m",
                "exp_samples": [
                    {"labels": f'{{alertname="Flexdriver{name}"}}', "value": 1} for name in names
                ],
            }
            for minute, names in firing.items()
        ]
        test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
        (tmp_path / "rules.yaml").write_text(yaml.safe_dump(RULES))
        (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [test]}))
        assert "SUCCESS" in tools.run(tools.promtool(), "test", "rules", tmp_path / "test.yaml").stdout

    return expect


def _of_a(series):
    return series.replace("{", '{instance="a",') if "{" in series else f'{series}{{instance="a"}}'


def test_every_alert_has_a_fault_here():
    assert [name for name, *_ in FAULTS] == list(ALERTS)


@pytest.mark.parametrize(("alert", "series", "values", "minute"), FAULTS)
def test_a_fault_that_lasts_fires_its_own_alert_alone(expect, alert, series, values, minute):
    expect({series: values}, {minute - 1: [], minute: [alert], 100: [alert]})


def test_what_a_standby_remembers_of_the_storage_fires_nothing(expect):
    stale = {
        series: values
        for name, series, values, _ in FAULTS
        if name in ("SeveralHolders", "StorageUnreadable", "PodAtRisk")
    }
    expect({**stale, "acting": "0x120"}, {100: ["NoController"]})


def test_a_pause_puts_pods_at_risk_on_purpose(expect):
    expect({"pods_at_risk": "9x120", "failover_paused": "1x120"}, {100: []})


def test_the_dashboards_queries_are_valid(tmp_path):
    panels = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
    queries = [
        each["expr"].replace("$__rate_interval", "5m") for panel in panels for each in panel["targets"]
    ]
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    report = tools.run(tools.promtool(), "check", "rules", tmp_path / "rules.yaml").stdout
    assert f"{len(queries)} rules found" in report
