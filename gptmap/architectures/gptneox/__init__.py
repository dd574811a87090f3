"""GPT-NeoX: Dolly and Pythia."""

from gptmap.architectures.gptneox.application import APPLICATIONS
from gptmap.architectures.gptneox.config import GPTNeoXConfig
from gptmap.architectures.gptneox.sources import GPTNeoXConventions
from gptmap.architectures.gptneox.table import TABLE
from gptmap.model.architecture import Architecture

ARCHITECTURE = Architecture(
    model_type="gpt_neox",
    title="GPT-NeoX",
    config=GPTNeoXConfig,
    table=TABLE,
    conventions=GPTNeoXConventions(),
    applications=APPLICATIONS,
)
