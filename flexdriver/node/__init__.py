"""What happens on a node: devices, file systems, mounts and the agent."""
