"""The settings of Graphcore's BLOOM application."""

from gptmap.architectures.bloom.config import BloomConfig
from gptmap.architectures.bloom.table import SEQUENCE_LENGTH
from gptmap.model.application import TWO_DEGREES, Application, Setting, model_settings

SETTINGS = {
    **model_settings(BloomConfig.SIZE_KEYS, layers=70, hidden=14336, heads=112, vocab=250880),
    **TWO_DEGREES,
    "sequence_length": Setting("model.sequence_length", SEQUENCE_LENGTH),
}

APPLICATIONS = (Application(SETTINGS, two_dimensional=True),)
