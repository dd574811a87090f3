"""An entry for an application's YAML file, under which it builds one model in one form."""

from __future__ import annotations

from gptmap.ipu.feasibility import needed_vocab
from gptmap.ipu.sharding import Sharding
from gptmap.model.config import ModelConfig
from gptmap.model.layout import Task


def preset_yaml(config: ModelConfig, sharding: Sharding, name: str) -> str:
    import yaml

    application = config.architecture.application_for(sharding.layout.two_dimensional)
    of_the_session = _session_settings(sharding)
    entry: dict[str, object] = {}
    for own_name, setting in application.settings.items():
        of_the_model = getattr(config, setting.key) if setting.key else None
        value = of_the_session.get(own_name, of_the_model)
        if value is not None or setting.null_is_a_value:
            _put(entry, setting.path, value)
    if sharding.layout.task in (Task.PRETRAINING, Task.CLASSIFICATION):
        entry["training"] = {}  # it tells such a preset from one for generation
    return yaml.safe_dump({"release": {name: entry}}, sort_keys=False, allow_unicode=True)


def _session_settings(sharding: Sharding) -> dict[str, object]:
    """None stands for what the entry leaves out."""
    mesh = sharding.mesh
    return {
        "vocab": needed_vocab(sharding),
        "dtype": sharding.dtype,
        "tp": mesh.tp,
        "tp2": mesh.tp2,
        "attention_tp": mesh.attention_tp if mesh.attention_tp != mesh.tp else None,
        "classes": sharding.sizes["classes"] or None,
        "sequence_length": sharding.sizes.get("sequence_length"),
    }


def _put(tree: dict[str, object], path: str, value: object) -> None:
    *branches, leaf = path.split(".")
    for key in branches:
        branch = tree.setdefault(key, {})
        assert isinstance(branch, dict)
        tree = branch
    tree[leaf] = value
