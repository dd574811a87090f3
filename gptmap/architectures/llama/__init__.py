"""Llama, with grouped key-value heads or without."""

from gptmap.architectures.llama.application import APPLICATIONS
from gptmap.architectures.llama.config import LlamaConfig
from gptmap.architectures.llama.sources import LlamaConventions
from gptmap.architectures.llama.table import TABLE
from gptmap.model.architecture import Architecture

ARCHITECTURE = Architecture(
    model_type="llama",
    title="Llama",
    config=LlamaConfig,
    table=TABLE,
    conventions=LlamaConventions(),
    applications=APPLICATIONS,
)
