"""Failover's Prometheus metrics. daemonset/monitoring/ has the alerts that read them."""

from prometheus_client import Counter, Gauge, Histogram

NODES = Gauge("flexdriver_nodes", "Nodes by this controller's verdict.", ["state"])
QUARANTINED = Gauge("flexdriver_nodes_quarantined", "Nodes that have the quarantine taint.")
UNPROBED = Gauge("flexdriver_nodes_unprobed", "Nodes that have never answered this controller's probes.")
HELD = Gauge("flexdriver_failover_held", "Nodes whose failover is held back.", ["reason"])
FAILING = Gauge("flexdriver_failover_failing", "Nodes whose last fence failed or could not be confirmed.")
LEFT_ALONE = Gauge("flexdriver_pods_left_alone", "Pods that stay on a dead node, or with a dead mount.")
AT_RISK = Gauge("flexdriver_pods_at_risk", "Pods that have not opted out, and would stay if their node died.")
PAUSED = Gauge("flexdriver_failover_paused", "1 during a pause.")
LAST_STEP = Gauge("flexdriver_failover_last_step_timestamp_seconds", "When the nodes were last judged.")
FENCES = Counter("flexdriver_fences", "Attempts to fence a volume.", ["backend", "result"])
PODS_DELETED = Counter("flexdriver_pods_deleted", "Pods deleted so that they start afresh.", ["cause"])
MOVE_SECONDS = Histogram(
    "flexdriver_fence_seconds",
    "From the start of a fence to the release of its volumes.",
    buckets=[0.3, 1, 3, 10, 30, 120],
)
REPAIRS = Counter("flexdriver_drift_repairs", "Disagreements with the storage that were put right.", ["kind"])
STORAGE_READABLE = Gauge(
    "flexdriver_storage_readable", "1 if the last list of all holders worked.", ["backend"]
)
SHARED = Gauge("flexdriver_volumes_with_several_holders", "Volumes that two hosts can write.", ["backend"])
