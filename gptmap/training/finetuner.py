"""The fine-tuning loop."""

from __future__ import annotations

import math
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator, Mapping, Sequence

import torch

from gptmap.errors import GptmapError, os_errors
from gptmap.execution.destination import check_free_space, private_mode
from gptmap.model.table import Task
from gptmap.model.unsharded import Origin
from gptmap.training import data, starting
from gptmap.training.components import initialize_optimizer, initialize_scheduler, shifted_cross_entropy
from gptmap.training.data import Example
from gptmap.training.epochs import save_epoch_checkpoint
from gptmap.training.recipes import Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Logger = Callable[[Mapping[str, float]], None]
TASKS = {"language_modeling": Task.GENERATION, "classification": Task.CLASSIFICATION}


@dataclass
class Finetuner:
    """One fine-tuning run. `get_finetuner` builds it from a recipe.

    Attributes:
        recipe: The run's settings.
        model: The model that is trained.
        tokenizer: Its tokenizer.
        train_examples: The tokenized examples to train on.
        validation_examples: Those to evaluate on.
        logger: Called with a dict of figures after each step and each evaluation.
    """

    recipe: Recipe
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    train_examples: Sequence[Example]
    validation_examples: Sequence[Example]
    logger: Logger | None = None

    def __post_init__(self) -> None:
        recipe = self.recipe
        schedule = self.recipe.lr_scheduler
        steps = recipe.trainer.epochs * math.ceil(len(self.train_examples) / recipe.dataloader.batch_size)
        self.optimizer = initialize_optimizer(self.model, **vars(recipe.optimizer))
        self.scheduler = initialize_scheduler(self.optimizer, schedule.total_steps or steps, schedule.warmup_steps)
        self._classifies = TASKS[recipe.trainer.name] is Task.CLASSIFICATION

    def train(self) -> list[Path]:
        """Run every epoch.

        Returns:
            The folder in which each epoch was saved.

        Raises:
            GptmapError: The loss or a weight is not finite, or a folder could not be written.
        """
        trainer = self.recipe.trainer
        folders = []
        step = 0
        torch.manual_seed(trainer.seed)
        if trainer.initial_eval:
            self._log({"epoch": 0, "step": 0, **self.evaluate()})
        for epoch in range(1, trainer.epochs + 1):
            examples = list(self.train_examples)
            if self.recipe.dataloader.shuffle:
                random.Random(trainer.seed + epoch).shuffle(examples)
            self.model.train()
            for batch in self._batches(examples):
                step += 1
                self._log({"epoch": epoch, "step": step, "train_loss": self._step(batch)})
            figures = self.evaluate()
            self._log({"epoch": epoch, "step": step, **figures})
            self._check_finite(epoch, figures["validation_loss"])
            parts = self.model, self.optimizer, self.scheduler
            run_folder = self.recipe.run_folder
            sync = self.recipe.trainer.sync
            folders.append(save_epoch_checkpoint(*parts, run_folder, epoch, self.tokenizer, sync=sync))
        return folders

    def evaluate(self) -> dict[str, float]:
        """Run the validation examples.

        Returns:
            `validation_loss`, and a classifier's `accuracy`.
        """
        self.model.eval()
        total = 0.0
        right = 0
        count = 0
        with torch.no_grad():
            for batch in self._batches(self.validation_examples):
                loss, logits = self._forward(batch)
                weight = len(logits) if self._classifies else int(batch["attention_mask"][:, 1:].sum())
                total = total + float(loss) * weight
                count = count + weight
                right += int((logits.argmax(-1) == batch["labels"]).sum()) if self._classifies else 0
        return {"validation_loss": total / count, **({"accuracy": right / count} if self._classifies else {})}

    def _check_finite(self, epoch: int, validation_loss: float) -> None:
        """Refuse to save an epoch whose weights or validation loss are not finite."""
        if not math.isfinite(validation_loss) or not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise GptmapError(
                f"After epoch {epoch}, the weights or the validation loss are not finite, so the epoch was not saved.\n"
                "Lower optimizer.lr, or raise optimizer.eps."
            )

    def _step(self, batch: Mapping[str, torch.Tensor]) -> float:
        loss, _ = self._forward(batch)
        if not loss.isfinite():
            raise GptmapError("The training loss is not finite. Lower optimizer.lr.")
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        self.optimizer.step()
        self.scheduler.step()
        return float(loss.detach())

    def _forward(self, batch: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        ids = batch["input_ids"]
        mask = batch["attention_mask"]
        logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        if self._classifies:
            return torch.nn.functional.cross_entropy(logits, batch["labels"]), logits
        return shifted_cross_entropy(logits, ids, mask), logits

    def _batches(self, examples: Sequence[Example]) -> Iterator[dict[str, torch.Tensor]]:
        size = self.recipe.dataloader.batch_size
        pad_id = self.tokenizer.pad_token_id if self._classifies else 0
        for start in range(0, len(examples), size):
            batch = data.collate(examples[start : start + size], pad_id)
            yield {name: tensor.to(self.model.device) for name, tensor in batch.items()}

    def _log(self, metrics: Mapping[str, float]) -> None:
        if self.logger:
            self.logger(metrics)


@os_errors()
def get_finetuner(recipe: Recipe, logger: Logger | None = None) -> Finetuner:
    """Load a recipe's model, tokenizer and data.

    Args:
        recipe: The result of `prepare_finetune_configs`.
        logger: Called with a dict of figures after each step and each evaluation. `wandb.log` fits.

    Returns:
        The run, ready to train.

    Raises:
        GptmapError: The model, the data or a setting is wrong, or the run's folder holds an earlier run.
    """
    trainer = recipe.trainer
    dataset = recipe.dataset
    if trainer.name not in TASKS:
        raise GptmapError(f"trainer.name is {trainer.name!r}; it must be {' or '.join(TASKS)}.")
    if any(recipe.run_folder.glob("epoch_*")):
        raise GptmapError(f"{recipe.run_folder} holds an earlier run. Set another trainer.run_name.")
    task = TASKS[trainer.name]
    device = _device(trainer.device)
    labelled = task is Task.CLASSIFICATION
    records = [data.read_records(file, dataset, labelled) for file in (dataset.train, dataset.validation) if file]
    start = starting.read_start(recipe, task)
    tokenizer = starting.load_tokenizer(recipe, start, task)
    positions = start.config.sizes["positions"]
    classes = {}
    if labelled:
        classes = starting.class_numbers([record.label for part in records for record in part], start.config)
        splits = [data.labelled_sequences(part, tokenizer, classes, positions, dataset.max_length) for part in records]
    else:
        length = min(dataset.max_length or data.BLOCK_TOKENS, positions)
        splits = [data.token_blocks(part, tokenizer, length) for part in records]
    if len(splits) == 1:
        splits = list(data.hold_out(splits[0], dataset.validation_fraction, trainer.seed))
    if not splits or not all(splits):
        raise GptmapError("There is too little data: training and validation need at least one example each.")
    model = starting.torch_model(start, task, classes, trainer.seed, tokenizer.pad_token_id).to(device)
    _prepare_run_folder(recipe, model, start.origin)
    if trainer.gradient_checkpointing:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()  # renamed in 5
    return Finetuner(recipe, model, tokenizer, splits[0], splits[1], logger)


def _prepare_run_folder(recipe: Recipe, model: PreTrainedModel, origin: Origin) -> None:
    """Create the run's folder, after checking that every epoch's checkpoint can be written there."""
    folder = recipe.run_folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    # Each epoch saves the weights twice, and two moments of each.
    weight_bytes = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    check_free_space(folder / "epoch_1", 4 * weight_bytes * recipe.trainer.epochs)
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise GptmapError(f"{folder} cannot be written: {error.strerror}. Set another trainer.output_dir.") from error
    folder.mkdir(private_mode(folder, origin), parents=True, exist_ok=True)


def _device(name: str | None) -> torch.device:
    try:
        one = torch.ones(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu"))
        one.item()  # the meta device makes tensors, and holds no values
        return one.device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise GptmapError(f"trainer.device is {name}, which torch cannot use: {error}") from error
