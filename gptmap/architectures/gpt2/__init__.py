"""GPT-2, and GPT-3 in its shape."""

from gptmap.architectures.gpt2.application import APPLICATIONS
from gptmap.architectures.gpt2.classifier import GPT2Classifier
from gptmap.architectures.gpt2.config import GPT2Config
from gptmap.architectures.gpt2.sources import GPT2Conventions
from gptmap.architectures.gpt2.table import TABLE
from gptmap.architectures.gpt2.widening import widen
from gptmap.model.architecture import Architecture, Training

ARCHITECTURE = Architecture(
    model_type="gpt2",
    title="GPT-2",
    config=GPT2Config,
    table=TABLE,
    conventions=GPT2Conventions(),
    applications=APPLICATIONS,
    training=Training(optimizer_in_state=False),
    classifier=GPT2Classifier(),
    widen=widen,
)
