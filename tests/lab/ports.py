"""A port for a server that must be told its number."""

import socket


def reserve_port():
    """While the returned socket is open, the kernel gives its port only to a server that names it."""
    both = socket.has_dualstack_ipv6()
    reservation = socket.socket(socket.AF_INET6 if both else socket.AF_INET)
    if both:
        reservation.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    return reservation
