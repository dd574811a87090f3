"""The forward pass against what Graphcore's own graphs computed, over a numerical simulation of Poplar."""

import json

import numpy as np
import pytest

from gptmap.architectures import parse_config
from gptmap.formats.stored import MemoryArray
from gptmap.graphs.stages import GraphInputs

from support import DATA, GPT2, RUNS, variables, weights

RECORDED = sorted(path.stem for path in (DATA / "logits").glob("*.npz"))


# These graphs hold their rotary tables or their alibi in float16.
TOLERANCES = {"gptj": 5e-4, "llama": 1e-3, "gptneox": 1e-3, "bloom": 1e-3}


def graph_of(checkpoint, config, tp2=1, is_stock=False):
    arrays = {name[4:] if name.startswith("fwd.") else name: x for name, x in variables(checkpoint).items()}
    stored = {name: MemoryArray(name, x) for name, x in arrays.items() if not name.startswith("optim.")}
    config = parse_config(config, "the config")
    return config.model_type.application.load_graph()(
        config, GraphInputs(stored, frozenset({"score.weight"}), tp2, is_stock)
    )


def recorded_graph(name, convert):
    if name.endswith("-dp2"):
        return graph_of(RUNS / name, json.loads((RUNS / "config.json").read_text()), 2, name.startswith("stock"))
    if name == "gpt2-classification":
        return graph_of(RUNS / name, GPT2)
    case = json.loads((DATA / "cases" / f"{name.replace('-stock', '').replace('-corrected', '')}.json").read_text())
    config = case["hf_config"]
    options = case["options"]
    checkpoint = convert(weights(config), config=config, layout=case["layout"], pad_rows="zero", **options)
    return graph_of(checkpoint, config, options.get("tp2", 1), name.endswith("stock"))


@pytest.mark.parametrize("name", RECORDED)
def test_the_output_is_graphcores(name, convert):
    with np.load(DATA / "logits" / f"{name}.npz") as recorded:
        ids = recorded["ids"]
        expected = recorded["output"]
        decoder = [recorded["decoder_ids"]] if "decoder_ids" in recorded else []
    *stages, last = recorded_graph(name, convert).stages(ids, *decoder)
    if name != "gpt2-model":  # that graph ends before the tied head, which `verify` runs for its figures
        stages.append(last)
    x = ids
    for stage in stages:
        x = stage.run(x)
    if name.startswith(("llama-lm", "gptneox-lm")):  # these graphs cut the padding off
        x = x[:, : expected.shape[1]]
    assert x.shape == expected.shape
    assert np.abs(x - expected).max() < TOLERANCES.get(name.partition("-")[0], 1e-5)


def test_every_record_is_there():
    assert len(RECORDED) == 32
