"""The control: the labeled images only, with ReliaMatch's augmentation, optimizer and whole budget."""

from reliamatch.config import Settings
from reliamatch.method import Method


class Supervised(Method):
    id = "supervised"
    title = "Labeled images only"

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        return base.replace(rounds=1, first_round=1, last_round=1)
