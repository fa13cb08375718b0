"""The long-running process on the masters: it gives `control` its ports, and reconciles the cluster."""
