"""A config made of nested namespaces, and a parser that takes each setting by its path or by its last name."""

import argparse
from pathlib import Path
from types import SimpleNamespace

import yaml

DEFAULTS = {"model.seed": 42, "execution.data_parallel": 1, "execution.micro_batch_size": 1}
TRAINING = {
    "training.steps": 1,
    "training.global_batch_size": 4,
    "training.optimizer.beta1": 0.9,
    "training.optimizer.beta2": 0.999,
    "training.optimizer.weight_decay": 0.01,
    "training.optimizer.learning_rate.maximum": 0.01,
    "execution.device_iterations": 1,
    "checkpoint.load": None,
    "checkpoint.save": None,
    "checkpoint.steps": 0,
}


class Config(SimpleNamespace):
    defaults = ()

    def validate(self):
        assert self.model.hidden_size % self.model.attention.heads == 0

    @property
    def gradient_accumulation(self):
        count, rest = divmod(self.training.global_batch_size, self.execution.data_parallel)
        if rest:
            raise RuntimeError("The replicas do not divide the batch.")
        return count


def flattened(section, prefix=""):
    for key, value in section.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def parse_args_with_presets(dclass, config_file, presets_key, default, custom_args=None, CLI_args=None):
    preset = yaml.safe_load(Path(config_file).read_text())[presets_key][default]
    settings = {**DEFAULTS, **dict(dclass.defaults), **dict(flattened(preset))}
    last_names = [path.rpartition(".")[2] for path in settings]
    parser = argparse.ArgumentParser()
    for (path, value), last_name in zip(settings.items(), last_names):
        short = [f"--{last_name}"] if last_names.count(last_name) == 1 else []
        parser.add_argument(f"--{path}", *short, type=yaml.safe_load, default=value)
    custom_args(parser)
    parsed = parser.parse_args(CLI_args)
    config = dclass()
    for path in settings:
        *sections, key = path.split(".")
        node = config
        for section in sections:
            node = vars(node).setdefault(section, SimpleNamespace())
        setattr(node, key, getattr(parsed, path))
    return config, parsed
