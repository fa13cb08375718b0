"""The alerts, the metrics and their page must agree."""

import re
from pathlib import Path

import yaml
from prometheus_client import REGISTRY

import flexdriver.controller.process
import flexdriver.flex.front_end  # noqa: F401 - the two register every metric

ROOT = Path(__file__).parents[4]
PAGE = (ROOT / "docs/monitoring.md").read_text()
(GROUP,) = yaml.safe_load((ROOT / "daemonset/monitoring/alerts.yaml").read_text())["spec"]["groups"]


def test_each_alert_reads_real_metrics_and_has_a_runbook():
    served = {each.name + ("_total" if each.type == "counter" else "") for each in REGISTRY.collect()}
    assert set(re.findall(r"flexdriver_\w+", PAGE + str(GROUP))) <= served
    assert re.findall(r"^### (\w+)", PAGE, re.MULTILINE) == [rule["alert"] for rule in GROUP["rules"]]


def test_each_metric_of_the_dashboard_exists():
    suffixes = {"counter": ["_total"], "histogram": ["_bucket", "_count", "_sum"]}
    served = {each.name + end for each in REGISTRY.collect() for end in suffixes.get(each.type, [""])}
    shown = set(re.findall(r"flexdriver_\w+", (ROOT / "daemonset/monitoring/dashboard.json").read_text()))
    assert shown
    assert shown <= served
