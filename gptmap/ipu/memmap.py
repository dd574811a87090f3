"""The 2D application's memory-mapped files: headerless bytes, named by variable id."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Mapping

from gptmap.errors import GptmapError
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import ArraySpec, FileArray, Stored
from gptmap.ipu.fitting import describe
from gptmap.ipu.recognition import recognise_layout
from gptmap.ipu.sharding import FWD, OPTIM, Sharding
from gptmap.model.config import ModelConfig
from gptmap.model.geometry import Mesh
from gptmap.model.table import QKV, WORD_EMBEDDING
from gptmap.report import Report

SCOPE = r"(embeddings\.|decoder\.[0-9]+\.|head\.)"
STATE_NAME = re.compile(rf"(fwd\.|optim\.)?{SCOPE}(.+)")
FILE_NAME = re.compile(rf"{SCOPE}(fwd\.|optim\.)(.+)\.npy")
FLOAT_OF_SIZE = {2: "float16", 4: "float32"}


def file_name(state_name: str) -> str:
    return STATE_NAME.sub(lambda match: f"{match[2]}{match[1] or FWD}{match[3]}.npy", state_name)


def variable_name(file: str) -> str:
    """Without `fwd.`; the file's own name if it is no variable's."""
    match = FILE_NAME.fullmatch(file)
    return f"{match[2].replace(FWD, '')}{match[1]}{match[3]}" if match else file


def read_headerless(
    files: Mapping[str, SourceFile], others: Mapping[str, Stored], config: ModelConfig, mesh: Mesh, where: str
) -> dict[str, Stored]:
    """Give each file its shape and dtype, and check its size. `others` are the variables that have headers."""
    lengths = {name: spec.nbytes for name, spec in others.items()}
    lengths.update({name: file.size for name, file in files.items()})
    sharding, report = _sharding(lengths, config, mesh, where), Report()
    expected = sharding.variables()
    for name, file in files.items():
        if name in expected:
            report.compare(file.path.name, f"{lengths[name]} bytes", f"{expected[name].nbytes} bytes")
    report.raise_any(f"The files in {where} are truncated, or are not this model as {describe(sharding)}.")
    specs = {name: expected.get(name, ArraySpec(name, (lengths[name],), "uint8")) for name in files}
    return {name: FileArray(replace(spec, name=files[name].path.name), files[name]) for name, spec in specs.items()}


def _sharding(lengths: Mapping[str, int], config: ModelConfig, mesh: Mesh, where: str) -> Sharding:
    """Dtypes and the session's own sizes follow from the files' lengths."""
    architecture, layout = recognise_layout((name for name in lengths if not name.startswith(OPTIM)), where)
    if architecture is not config.architecture or not layout.two_dimensional:
        raise GptmapError(f"{where} holds .npy files, which only gpt2-pretraining-2d has, with a GPT-2 config.")
    sizes = config.sizes
    table = architecture.weights(layout, 1)

    def dtype_of(name: str) -> str:
        return FLOAT_OF_SIZE.get(lengths.get(name, 0) // sizes.hidden, "float32")

    norm = table[-1].variable
    moments = dtype_of(f"{OPTIM}{norm}.first_order"), dtype_of(f"{OPTIM}{norm}.second_order")
    sharding = Sharding(architecture, layout, mesh, dtype_of(norm), sizes, moments=moments)
    sharding.check(config.heads)
    row_bytes = ArraySpec("", (sizes.hidden,), sharding.dtype).nbytes
    for weight in table:
        if weight.offsets:
            size = "vocab" if weight.key == WORD_EMBEDDING else "positions"
            sizes = sizes._replace(**{size: max(getattr(sizes, size), lengths.get(weight.variable, 0) // row_bytes)})
    bias = next(weight for weight in table if weight.param.dims == (QKV,))
    return replace(sharding, sizes=sizes, uncorrected_bias=lengths.get(bias.variable) != 3 * row_bytes)
