"""Policy: the one-writer rule, failover and provisioning."""
