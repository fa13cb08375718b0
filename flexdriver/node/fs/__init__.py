"""What is on a device: probing, checking, formatting and growing."""
