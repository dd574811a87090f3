"""What a model comes to at each degree, from its sizes alone."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gptmap.huggingface.regularising import Source
from gptmap.ipu.feasibility import best_attention_degree, fitting_degrees, needed_vocab
from gptmap.ipu.sharding import Sharding
from gptmap.ipu.target import Target, or_else
from gptmap.model.arithmetic import Severity, check_possible
from gptmap.model.config import ModelConfig
from gptmap.model.dims import Axis
from gptmap.model.layout import Layout
from gptmap.model.rows import Role
from gptmap.workflows.describing import check_body
from gptmap.workflows.preset_entries import preset_yaml

POD_SIZES = (2, 4, 8, 16, 32, 64)
MOMENT_BYTES = 2 * 4  # two of float32 for each weight


@dataclass(frozen=True)
class Degree:
    """A model on one mesh of IPUs.

    Attributes:
        tp: The tensor-parallel degree.
        tp2: The second degree, which is 1 outside the two-dimensional layouts.
        attention_tp: How many ways attention is cut. It is less than `tp` where `tp` does not divide the heads.
        padded_vocab: The rows of the word embedding, padding included.
        padding_rows: How many of those are padding.
        vocab_size: The `vocab_size` that the application must be given.
        weight_bytes_per_ipu: The weights that each IPU holds.
        optimizer_bytes_per_ipu: Adam's state for them. None if the application does not train.
    """

    tp: int
    tp2: int
    attention_tp: int
    padded_vocab: int
    padding_rows: int
    vocab_size: int
    weight_bytes_per_ipu: int
    optimizer_bytes_per_ipu: int | None


@dataclass(frozen=True)
class Plan:
    """How a model can be run. It gives sizes: only the compiler knows what fits an IPU's memory.

    Attributes:
        architecture: The config's model_type.
        layout: The layout that the sizes are for.
        dtype: The dtype that they are for.
        degrees: Each degree that fits, or only the one that was asked for.
        obstacles: What the stock graph cannot compute, or computes only with a further setting.
        yaml: An entry for the application's YAML file, if one was asked for.
    """

    architecture: str
    layout: str
    dtype: str
    degrees: tuple[Degree, ...]
    obstacles: tuple[str, ...]
    yaml: str | None = None


def plan_of(source: Source, target: Target, with_yaml: bool, name: str | None) -> Plan:
    model_type = source.config.architecture.model_type
    layout = target.choose_layout(source.config, source.config.default_layout)
    departures = source.config.departures(layout)
    if with_yaml:
        check_possible(departures)
    if all(entry.severity is not Severity.REFUSE for entry in departures):  # otherwise it has other tensors
        check_body(source)

    config = _config_on_the_ipu(source, layout)
    degrees = _useful_degrees(config) if target.degrees.tp is None else [target.degrees.mesh().tp]
    shardings = [_at_degree(target, config, tp).sharding(config, layout, moments=None) for tp in degrees]
    return Plan(
        architecture=model_type,
        layout=layout.name,
        dtype=shardings[0].dtype,
        degrees=tuple(map(_degree_of, shardings)),
        obstacles=_obstacles(source, layout),
        yaml=preset_yaml(config, shardings[0], name or f"{model_type}_tp{degrees[0]}") if with_yaml else None,
    )


def _config_on_the_ipu(source: Source, layout: Layout) -> ModelConfig:
    """A classifier gets its new tokens there, and a score head if it has none."""
    config, classifier = source.config_for(layout), source.config.architecture.classifier
    if classifier and layout.classifies:
        return replace(
            config.with_new_tokens(), classes=config.classes or config.labelled_classes or classifier.default_classes
        )
    return config


def _at_degree(target: Target, config: ModelConfig, tp: int) -> Target:
    """Unless the user has chosen, attention is cut as many ways as fit."""
    degrees = replace(target.degrees, tp=tp)
    if config.architecture.table.has_axis(Axis.ATTENTION):
        degrees = or_else(degrees, attention_tp=best_attention_degree(config.architecture, config.sizes, tp))
    return replace(target, degrees=degrees)


def _obstacles(source: Source, layout: Layout) -> tuple[str, ...]:
    obstacles = [entry.text for entry in source.config.departures(layout)]
    if source.head_obstacle and layout.predicts_tokens:
        obstacles.append(source.head_obstacle)
    return tuple(obstacles)


def _useful_degrees(config: ModelConfig) -> list[int]:
    """A degree that needs attention cut fewer ways is listed only for whole pods."""
    architecture, sizes = config.architecture, config.sizes
    pods = set(POD_SIZES).intersection(fitting_degrees(architecture, sizes, Axis.TP))
    return sorted(pods.union(fitting_degrees(architecture, sizes)))


def _degree_of(sharding: Sharding) -> Degree:
    embedding = next(weight for weight in sharding.table if weight.role is Role.WORD_EMBEDDING)
    padded_vocab, mesh = sharding.geometry(embedding).rows.padded, sharding.mesh
    weights_per_ipu = replace(sharding, dtype="uint8").bytes_per_ipu()  # at one byte each
    return Degree(
        tp=mesh.tp,
        tp2=mesh.tp2,
        attention_tp=mesh.attention_tp,
        padded_vocab=padded_vocab,
        padding_rows=padded_vocab - sharding.sizes["vocab"],
        vocab_size=needed_vocab(sharding),
        weight_bytes_per_ipu=sharding.bytes_per_ipu(),
        optimizer_bytes_per_ipu=MOMENT_BYTES * weights_per_ipu if sharding.architecture.training else None,
    )
