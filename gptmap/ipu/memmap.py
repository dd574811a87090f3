"""Memory-mapped variables: headerless bytes, whose shapes must come from a config and the degrees."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection, Mapping

from gptmap.architectures import ARCHITECTURES
from gptmap.errors import GptmapError
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, FileArray, Stored
from gptmap.ipu.feasibility import check_feasible
from gptmap.ipu.recognition import majority, telling_moments
from gptmap.ipu.sharding import CORRECTED, MOMENTS, OPTIM, STOCK, Sharding
from gptmap.model.architecture import Architecture
from gptmap.model.config import ModelConfig
from gptmap.model.dims import ROOMY_SIZES, TOKENS, Dim, Mesh
from gptmap.model.layout import Layout
from gptmap.report import Report, in_first_layer

FLOAT_OF_SIZE = {2: "float16", 4: "float32"}


def mapped_layouts() -> dict[Architecture, Layout]:
    return {entry: layout for entry in ARCHITECTURES for layout in entry.table.layouts if layout.mapped_file}


def mapped_variables(architecture: Architecture, layers: int) -> dict[str, str]:
    """Each file that such a model may have, and its variable."""
    layout = mapped_layouts()[architecture]
    assert layout.mapped_file
    moments = ("float32", "float32") if architecture.training else None
    names = Sharding(architecture, layout, Mesh.of(1), "float32", {"layers": layers}, moments=moments).variables()
    return {layout.mapped_file(name): name for name in names}


def family_of_files(file_names: Collection[str]) -> Architecture:
    found = set(map(in_first_layer, file_names))
    return max(mapped_layouts(), key=lambda architecture: len(found.intersection(mapped_variables(architecture, 1))))


def read_headerless(
    files: Mapping[str, SourceFile], others: Mapping[str, Stored], config: ModelConfig, mesh: Mesh, where: str
) -> dict[str, Stored]:
    """Give each file its shape and dtype, and check its size. `others` have headers, and are a newer save's."""
    layouts = mapped_layouts()
    if config.architecture not in layouts:
        names = " and ".join(layout.name for layout in layouts.values())
        raise GptmapError(
            f"{where} holds .npy files, which only {names} have. The model is a {config.architecture.title}."
        )
    variable_of = mapped_variables(config.architecture, config.sizes["layers"])
    by_variable = {variable_of.get(name, name): file for name, file in files.items()}
    by_variable = {name: file for name, file in by_variable.items() if name not in others}
    lengths = {name: spec.nbytes for name, spec in others.items()}
    lengths.update({name: file.size for name, file in by_variable.items()})

    sizes = {**config.architecture.table.session_sizes, **config.sizes}
    assumed = Sharding(config.architecture, layouts[config.architecture], mesh, "float32", sizes)
    check_feasible(assumed)
    sharding = _with_graph(_with_dp(_with_room(_with_dtypes(assumed, lengths), lengths), lengths), lengths)
    expected, report, variables = sharding.variables(), Report(), {}
    for name, file in by_variable.items():
        spec = expected.get(name, ArraySpec(name, (file.size,), "uint8"))  # the strict check names such a stranger
        report.compare(file.path.name, f"{file.size} bytes", f"{spec.nbytes} bytes")
        variables[name] = FileArray(replace(spec, name=file.path.name), file)
    report.raise_any(f"The files in {where} are truncated, or are not this model as {sharding.describe()}.")
    return dict(variables)


def _with_dtypes(sharding: Sharding, lengths: Mapping[str, int]) -> Sharding:
    final_norm = sharding.table[-1].variable

    def dtype_of(name: str) -> str:
        return FLOAT_OF_SIZE.get(lengths.get(name, 0) // sharding.sizes["hidden"], "float32")

    first, second = (dtype_of(OPTIM + final_norm + kind) for kind in MOMENTS)
    return replace(sharding, dtype=dtype_of(final_norm), moments=(first, second))


def _with_room(sharding: Sharding, lengths: Mapping[str, int]) -> Sharding:
    """A size that is the session's own follows from the length of a variable that grows with it."""
    rows: list[tuple[str, tuple[Dim, ...]]] = [(name, row.dims) for name, row in sharding.constants.items()]
    rows += [(sharding.weight_specs(weight)[0].name, weight.dims) for weight in sharding.table]
    for size in (*ROOMY_SIZES, *sharding.architecture.table.session_sizes):
        witness = next((name for name, dims in rows if [dim.size for dim in dims].count(size) == 1), None)
        if witness is not None and witness in lengths:
            unpadded = TOKENS.align * sharding.mesh.tp
            bytes_each = sharding.resized(**{size: unpadded}).variables()[witness].nbytes // unpadded
            least = sharding.sizes[size] if size in ROOMY_SIZES else 1
            sharding = sharding.resized(**{size: max(least, lengths[witness] // bytes_each)})
    return sharding


def _with_dp(sharding: Sharding, lengths: Mapping[str, int]) -> Sharding:
    copies = (lengths[spec.name] // spec.nbytes for spec in telling_moments(sharding) if spec.name in lengths)
    return replace(sharding, dp=max(1, majority(copies, 1)))


def _with_graph(sharding: Sharding, lengths: Mapping[str, int]) -> Sharding:
    def agreement(candidate: Sharding) -> int:
        return sum(lengths.get(name) == spec.nbytes for name, spec in candidate.variables().items())

    return max((replace(sharding, graph=graph) for graph in (CORRECTED, STOCK)), key=agreement)
