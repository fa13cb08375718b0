from tests.node.machine import machine

__all__ = ["machine"]
