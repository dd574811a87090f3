"""T5 version 1.1, and Flan-T5."""

from gptmap.architectures.t5.application import APPLICATIONS
from gptmap.architectures.t5.config import T5Config
from gptmap.architectures.t5.sources import T5Conventions
from gptmap.architectures.t5.table import TABLE
from gptmap.model.architecture import Architecture, Training

ARCHITECTURE = Architecture(
    model_type="t5",
    title="T5",
    config=T5Config,
    table=TABLE,
    conventions=T5Conventions(),
    applications=APPLICATIONS,
    training=Training(),
)
