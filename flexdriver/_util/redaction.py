"""Keeps known secrets out of replies, logs and events."""

import binascii

_SHORTEST = 4  # Hiding anything shorter would garble ordinary words.
_known: set[str] = set()


def conceal(*secrets: str) -> None:
    """Hide these from now on, both plain and in base64."""
    for secret in secrets:
        if len(secret) >= _SHORTEST:
            _known.update((secret, binascii.b2a_base64(secret.encode(), newline=False).decode()))


def redact(text: str) -> str:
    present = [secret for secret in _known.copy() if secret in text]  # Another thread may be adding.
    for secret in sorted(present, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
