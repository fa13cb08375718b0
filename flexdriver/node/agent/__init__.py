"""The long-running process on each node. It alone, of `node`, talks to Kubernetes."""
