"""The operator's commands. Any other first argument is taken for a call-out."""

OPERATOR_COMMANDS = (
    "agent",
    "config",
    "controller",
    "doctor",
    "drill",
    "explain",
    "failover",
    "fence",
    "migrate",
    "selftest",
    "snapshot",
    "status",
    "uninstall-check",
    "volume",
)
