"""The command that trains."""

from typing import List, Mapping, Optional

from typing_extensions import Annotated

from gptmap.cli import options as o
from gptmap.cli.running import announce, messages


def finetune(
    recipe: Annotated[str, o.argument("RECIPE", "A YAML file, its name in --recipes, or a name with -f=NAME.")],
    overrides: Annotated[Optional[List[str]], o.argument("KEY=VALUE", "Such as optimizer.lr=1e-4.")] = None,
    recipes: Annotated[str, o.option("FOLDER", "Where recipes are found by name. Default: here.")] = ".",
    no_sync: o.NoSync = False,
) -> None:
    """Fine-tune with PyTorch, and write epoch folders.

    Needs the extra `train`.
    """
    with messages():
        from gptmap.training import get_finetuner, prepare_finetune_configs

        settings = prepare_finetune_configs(recipe, overrides or (), recipes)
        if no_sync:
            settings.trainer.sync = False
        folders = get_finetuner(settings, _print_epochs).train()
    announce(f"Wrote {folders[-1]}")


def _print_epochs(metrics: Mapping[str, float]) -> None:
    if "validation_loss" in metrics:
        announce("  ".join(f"{name.replace('_', ' ')} {value:.5g}" for name, value in metrics.items()))
