from pathlib import Path

from tests.effects.threads import OnWorker

EFFECTS = ["charge", "pay", "ship", "invoice"]


class Shop(OnWorker):
    """A thread of the graph `shop`."""

    def __init__(self, rig, *script):
        super().__init__(rig, "shop", *script)

    def begin(self):
        Path(f"{self.journal}.begin").touch()
        return self

    def times_begun(self):
        return len(Path(f"{self.journal}.begun").read_text())

    def finish(self):
        self.begin().release()
        assert self.ending() == "success"
        assert [each.split("-")[0] for each in self.log()[1:5]] == EFFECTS
        assert (self.log()[0], self.log()[6:]) == ("begun", ["noted"])

    def acted_on(self):
        """What a provider that drops repeats of a key would have done."""
        return list(dict(zip(self.calls("key"), self.calls(), strict=True)).values())
