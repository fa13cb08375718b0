"""Files in a dict, with as much of pathlib as the node's code uses. No system call accepts these paths."""

import posixpath
from fnmatch import fnmatchcase


class MemoryPath:
    __slots__ = ("_files", "_text")

    def __init__(self, files, text):
        self._files, self._text = files, text

    def __str__(self):
        return self._text

    def __eq__(self, other):
        return isinstance(other, MemoryPath) and self._text == other._text

    def __lt__(self, other):
        return self._text < other._text

    def __hash__(self):
        return hash(self._text)

    def __truediv__(self, name):
        return MemoryPath(self._files, f"{self._text}/{name}")

    @property
    def parent(self):
        return MemoryPath(self._files, self._text.rpartition("/")[0])

    @property
    def name(self):
        return self._text.rpartition("/")[2]

    @property
    def stem(self):
        return posixpath.splitext(self.name)[0]

    def with_suffix(self, suffix):
        return self.parent / (self.stem + suffix)

    def with_name(self, name):
        return self.parent / name

    def exists(self):
        return self._text in self._files

    def glob(self, pattern):
        whole = f"{self._text}/{pattern}"
        return [
            MemoryPath(self._files, text)
            for text in self._files
            if text.startswith(self._text)
            and text.count("/") == whole.count("/")
            and fnmatchcase(text, whole)
        ]

    def read_bytes(self):
        if self._text not in self._files:
            raise FileNotFoundError(self._text)
        return self._files[self._text]

    def read_text(self, errors="strict"):
        return self.read_bytes().decode(errors=errors)

    def write_bytes(self, data):
        self._files[self._text] = data

    def unlink(self, missing_ok=False):
        if self._files.pop(self._text, None) is None and not missing_ok:
            raise FileNotFoundError(self._text)
