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
from gptmap.model.layout import Task
from gptmap.model.rows import Role
from gptmap.spelling import option
from gptmap.workflows.describing import check_body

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
    architecture, degrees = source.config.architecture, target.degrees
    layout = target.choose_layout(source.config, source.config.default_layout)
    config, departures = source.config_for(layout), source.config.departures(layout)
    if with_yaml:
        check_possible(departures)
    if all(entry.severity is not Severity.REFUSE for entry in departures):  # otherwise it has other tensors
        check_body(source)
    if architecture.classifier and layout.classifies:
        classes = config.classes or architecture.classifier.default_classes
        config = replace(config.with_new_tokens(), classes=classes)

    shardings = []
    for tp in _useful_degrees(config) if degrees.tp is None else [degrees.mesh().tp]:
        best = (
            best_attention_degree(architecture, config.sizes, tp)
            if architecture.table.has_axis(Axis.ATTENTION)
            else None
        )
        chosen = or_else(degrees, tp=tp, attention_tp=best)
        shardings.append(replace(target, degrees=chosen).sharding(config, layout, moments=None))
    obstacles = [entry.text for entry in departures]
    if layout.stock_graph:
        obstacles.append(
            f"The stock graph needs the QKV bias folded, unless it is zero: use {option('graph', 'stock')}."
        )
    if source.head_obstacle and layout.predicts_tokens:
        obstacles.append(source.head_obstacle)
    entry = (
        _preset_yaml(config, shardings[0], name or f"{architecture.model_type}_tp{degrees.tp}") if with_yaml else None
    )
    sizes = tuple(map(_degree_of, shardings))
    return Plan(architecture.model_type, layout.name, shardings[0].dtype, sizes, tuple(obstacles), entry)


def _useful_degrees(config: ModelConfig) -> list[int]:
    """A degree that needs attention cut fewer ways is listed only for whole pods."""
    architecture, sizes = config.architecture, config.sizes
    pods = set(POD_SIZES).intersection(fitting_degrees(architecture, sizes, Axis.TP))
    return sorted(pods.union(fitting_degrees(architecture, sizes)))


def _degree_of(sharding: Sharding) -> Degree:
    embedding = next(weight for weight in sharding.table if weight.role is Role.WORD_EMBEDDING)
    padded_vocab, mesh = sharding.geometry(embedding).rows.padded, sharding.mesh
    weights_per_ipu = replace(sharding, dtype="uint8").bytes_per_ipu()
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


def _preset_yaml(config: ModelConfig, sharding: Sharding, name: str) -> str:
    import yaml

    layout, mesh = sharding.layout, sharding.mesh
    chosen = {
        "vocab": needed_vocab(sharding),
        "dtype": sharding.dtype,
        "tp": mesh.tp,
        "tp2": mesh.tp2,
        "attention_tp": mesh.attention_tp if mesh.attention_tp != mesh.tp else None,
        "classes": sharding.sizes["classes"] or None,
        "sequence_length": sharding.sizes.get("sequence_length"),
    }
    entry: dict[str, object] = {}
    for own_name, setting in config.architecture.application_for(layout.two_dimensional).settings.items():
        value = chosen.get(own_name, getattr(config, setting.key) if setting.key else None)
        if value is not None or setting.null_is_a_value:
            _put(entry, setting.path, value)
    if layout.task in (Task.PRETRAINING, Task.CLASSIFICATION):
        entry["training"] = {}  # it tells such a preset from one for generation
    return yaml.safe_dump({"release": {name: entry}}, sort_keys=False, allow_unicode=True)


def _put(tree: dict[str, object], path: str, value: object) -> None:
    first, _, rest = path.partition(".")
    if not rest:
        tree[first] = value
        return
    branch = tree.setdefault(first, {})
    assert isinstance(branch, dict)
    _put(branch, rest, value)
