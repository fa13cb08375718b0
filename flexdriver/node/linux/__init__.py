"""The kernel and the storage daemons, with no knowledge of volumes."""
