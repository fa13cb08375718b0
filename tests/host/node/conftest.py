from tests.host.node.machine import machine

__all__ = ["machine"]
