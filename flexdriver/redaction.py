"""Keeps known secrets out of replies, logs and events."""

import binascii

_SHORTEST = 4  # Hiding anything shorter would garble ordinary words.
_known: frozenset[str] = frozenset()


def conceal(*secrets: str) -> None:
    """Hide these from now on, both plain and in base64."""
    global _known
    plain = {secret for secret in secrets if len(secret) >= _SHORTEST}
    encoded = {binascii.b2a_base64(secret.encode(), newline=False).decode() for secret in plain}
    _known |= plain | encoded


def redact(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
