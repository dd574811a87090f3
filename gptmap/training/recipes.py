"""Reading and checking the YAML recipes of `finetune`. The dataclasses here are their schema."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import List, Optional, Sequence, Union, cast

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gptmap import limits
from gptmap.errors import GptmapError, os_errors
from gptmap.formats.documents import read_document
from gptmap.formats.yaml_bounds import check_yaml, yaml_errors

NAME_IN_CHECKPOINT = re.compile(r"-f=([^/]+?)(?:-\w+=|/|$)")
SUFFIXES = (".yaml", ".yml")


@dataclass
class DatasetSection:
    train: str = MISSING
    validation: Optional[str] = None
    validation_fraction: float = 0.1  # of `train`, held out if there is no validation file
    max_length: Optional[int] = None
    text_field: str = "text"
    pair_field: str = "text_pair"
    label_field: str = "label"
    tokenizer: Optional[str] = None
    cache_dir: Optional[str] = None


@dataclass
class DataloaderSection:
    batch_size: int = 4
    shuffle: bool = True


@dataclass
class OptimizerSection:
    lr: float = 5e-5
    weight_decay: float = 0.01
    betas: List[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-6


@dataclass
class SchedulerSection:
    warmup_steps: int = 0
    total_steps: Optional[int] = None


@dataclass
class TrainerSection:
    name: str = "language_modeling"
    epochs: int = 1
    output_dir: str = "runs"
    run_name: Optional[str] = None
    device: Optional[str] = None
    seed: int = 42
    gradient_checkpointing: bool = False
    initial_eval: bool = False
    sync: bool = True


@dataclass
class ModelSection:
    source: str = MISSING
    config: Optional[str] = None
    cache_dir: Optional[str] = None


@dataclass
class Recipe:
    """The settings of a fine-tuning run, in the sections of its YAML file.

    Attributes:
        model: What to start from.
        dataset: The files to train and evaluate on.
        dataloader: How examples are batched.
        optimizer: AdamW's settings.
        lr_scheduler: The settings of the cosine schedule.
        trainer: The task, the epochs and the output.
    """

    model: ModelSection = field(default_factory=ModelSection)
    dataset: DatasetSection = field(default_factory=DatasetSection)
    dataloader: DataloaderSection = field(default_factory=DataloaderSection)
    optimizer: OptimizerSection = field(default_factory=OptimizerSection)
    lr_scheduler: SchedulerSection = field(default_factory=SchedulerSection)
    trainer: TrainerSection = field(default_factory=TrainerSection)

    @property
    def run_folder(self) -> Path:
        """Where the epochs' folders go."""
        return Path(os.path.expanduser(self.trainer.output_dir), str(self.trainer.run_name))


@os_errors()
def prepare_finetune_configs(
    recipe: Union[str, "os.PathLike[str]"], overrides: Sequence[str] = (), folder: Union[str, "os.PathLike[str]"] = "."
) -> Recipe:
    """Read a recipe, and fill in its defaults.

    Args:
        recipe: A YAML file, the name of one in `folder`, or an earlier run's name, such as "gpt2-f=stories_ft", which
            contains its recipe's name.
        overrides: Settings that win over the file, such as "optimizer.lr=1e-4".
        folder: Where recipes are found by name.

    Returns:
        The checked recipe.

    Raises:
        GptmapError: There is no such recipe, or a key or a value in it is wrong.
    """
    path = _find(os.fspath(recipe), Path(os.path.expanduser(folder)))
    for override in overrides:
        if "=" not in override:
            raise GptmapError(f"The override {override!r} is not of the form key=value.")
        check_yaml(override.partition("=")[2], f"The override {override!r}", limits.RECIPE_VALUES)
    content = read_document(path, limits.YAML_BYTES)
    check_yaml(content, str(path), limits.RECIPE_VALUES)
    with yaml_errors(f"The recipe {path}, or an override,"):
        result = _fill_schema(path, content, overrides)
    _check_ranges(result)
    model = result.model
    dataset = result.dataset
    trainer = result.trainer
    dataset.tokenizer = dataset.tokenizer or model.source
    dataset.cache_dir = dataset.cache_dir or model.cache_dir
    name = trainer.run_name or f"{Path(model.source).name}-f={path.stem}"
    trainer.run_name = name if name.endswith("_ft") else f"{name}_ft"
    return result


def _fill_schema(path: Path, content: bytes, overrides: Sequence[str]) -> Recipe:
    try:
        written = OmegaConf.create(content.decode("utf-8-sig"))
        merged = OmegaConf.merge(OmegaConf.structured(Recipe), written, OmegaConf.from_dotlist(list(overrides)))
        expansion = _expansion(OmegaConf.to_container(merged))
        limits.enforce(f"The expansion of the interpolations in {path}", expansion, limits.RECIPE_VALUES)
        return cast(Recipe, OmegaConf.to_object(merged))
    except (OmegaConfBaseException, TypeError, AssertionError) as error:
        key = f" at {error.full_key}" if isinstance(error, OmegaConfBaseException) and error.full_key else ""
        first_line = str(error).partition("\n")[0]
        raise GptmapError(f"The recipe {path} is wrong{key}: {first_line}") from error


def _expansion(value: object) -> int:
    """Estimate the most that a recipe can grow when its `${...}` references are expanded, as a factor."""
    if isinstance(value, (dict, list)):
        return math.prod(map(_expansion, value.values() if isinstance(value, dict) else value))
    return max(1, str(value).count("${"))


def _find(recipe: str, folder: Path) -> Path:
    path = Path(os.path.expanduser(recipe))
    if path.suffix.lower() in SUFFIXES and path.is_file():
        return path
    # A run of a run names two recipes; the last is its own.
    name = [recipe, *NAME_IN_CHECKPOINT.findall(recipe)][-1]
    for stem in (name, re.sub(r"(_ft)?(\.pt)?$", "", name)):
        for suffix in ("", *SUFFIXES):
            candidate = folder / f"{stem}{suffix}"
            if candidate.suffix in SUFFIXES and candidate.is_file():
                return candidate
    known = ", ".join(sorted(file.stem for suffix in SUFFIXES for file in folder.glob(f"*{suffix}"))) or "none"
    raise GptmapError(f"There is no recipe {name}.\nThe recipes in {folder.absolute()}: {known}.")


def _check_ranges(recipe: Recipe) -> None:
    optimizer = recipe.optimizer
    scheduler = recipe.lr_scheduler
    rules = {
        "trainer.epochs must be at least 1": recipe.trainer.epochs >= 1,
        "trainer.seed must be from 0 to 2**32 - 1": 0 <= recipe.trainer.seed < 2**32,
        "dataloader.batch_size must be at least 1": recipe.dataloader.batch_size >= 1,
        "dataset.max_length must be at least 2": recipe.dataset.max_length is None or recipe.dataset.max_length >= 2,
        "dataset.validation_fraction must be between 0 and 1": 0 < recipe.dataset.validation_fraction < 1,
        "optimizer.betas must be two numbers below 1": [0 <= beta < 1 for beta in optimizer.betas] == [True, True],
        "lr, eps and weight_decay cannot be negative": min(optimizer.lr, optimizer.eps, optimizer.weight_decay) >= 0,
        "lr_scheduler's steps cannot be negative": min(scheduler.warmup_steps, scheduler.total_steps or 0) >= 0,
    }
    broken = [rule for rule, holds in rules.items() if not holds]
    if broken:
        raise GptmapError(f"In the recipe, {'; '.join(broken)}.")
