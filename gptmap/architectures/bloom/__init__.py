"""BLOOM."""

from gptmap.architectures.bloom.application import APPLICATIONS
from gptmap.architectures.bloom.config import BloomConfig
from gptmap.architectures.bloom.sources import BloomConventions
from gptmap.architectures.bloom.table import TABLE
from gptmap.model.architecture import Architecture

ARCHITECTURE = Architecture(
    model_type="bloom",
    title="BLOOM",
    config=BloomConfig,
    table=TABLE,
    conventions=BloomConventions(),
    applications=APPLICATIONS,
)
