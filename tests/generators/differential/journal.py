"""The world outside a generated graph: a record of what its nodes did, and an outage switch."""

from pathlib import Path


class Journal:
    """In files, since the nodes may run in a worker."""

    def __init__(self, path):
        self.path, self._outage = Path(path), Path(f"{path}.outage")

    def note(self, entry):
        with self.path.open("a") as file:
            file.write(f"{entry}\n")

    def take(self):
        """What has been noted since the last call. Sorted, as parallel nodes have no order."""
        entries = self.path.read_text().splitlines() if self.path.exists() else []
        self.path.unlink(missing_ok=True)
        return sorted(entries)

    def break_node(self, name):
        if name:
            self._outage.write_text(name)
        else:
            self._outage.unlink(missing_ok=True)

    def is_broken(self, name):
        return self._outage.exists() and self._outage.read_text() == name
