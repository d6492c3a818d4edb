"""A network for a device: in integers, and as C."""
