"""GPT-J."""

from gptmap.architectures.gptj.application import APPLICATIONS
from gptmap.architectures.gptj.config import GPTJConfig
from gptmap.architectures.gptj.sources import GPTJConventions
from gptmap.architectures.gptj.table import TABLE
from gptmap.model.architecture import Architecture, Training

ARCHITECTURE = Architecture(
    model_type="gptj",
    title="GPT-J",
    config=GPTJConfig,
    table=TABLE,
    conventions=GPTJConventions(),
    applications=APPLICATIONS,
    training=Training(kept_checkpoints=4),
)
