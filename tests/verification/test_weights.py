"""How `verify` reads a source: apart from the converter, and without trusting it to stay."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import save_file as save_torch_file

import gptmap
from gptmap import GptmapError
from gptmap.formats import safetensors as own_reader
from gptmap.formats.source_file import SourceFile
from gptmap.formats.stored import FileArray
from gptmap.tensors.computed import LowRankSum
from gptmap.verification import weights as library_loader

from families import T5
from support import (
    GPT2,
    GPTJ,
    WTE,
    live_model,
    parameters,
    put_variable,
    seeded,
    torch_weights,
    variables,
    weights,
    write_config,
    write_model,
)

CAN_MAP_ONLY = not library_loader.CAN_READ_UNMAPPED


@pytest.fixture(params=["as installed", "mapped"])
def _each_backend(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(library_loader, "CAN_READ_UNMAPPED", False)
        monkeypatch.setattr("gptmap.graphs.variables.BAND_ELEMENTS", 3000)


def test_a_misread_by_the_converter_does_not_fool_both(gpt2, convert, monkeypatch):
    def misread(spec, file, offset):
        return FileArray(spec, file, offset - 4 * spec.name.endswith("1.ln_2.weight"))

    monkeypatch.setattr(own_reader, "FileArray", misread)
    assert "h.1.ln_2.weight" in gptmap.verify(convert(gpt2, tp=2), gpt2).failures[0]


@pytest.mark.usefixtures("_each_backend")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_float_is_read(dtype, convert):
    source = write_config(Path("source"), GPTJ)
    tensors = {name: tensor.to(dtype) for name, tensor in torch_weights(GPTJ).items()}
    save_torch_file(tensors, str(source / "model.safetensors"))
    result = gptmap.verify(convert(source, tp=2), source)
    assert result.failures == ()
    assert result.notes == ()
    assert (result.rounding_logit_error == 0) == (dtype == torch.float16)


@pytest.mark.usefixtures("_each_backend")
@pytest.mark.parametrize("change", ["truncated", "replaced"])
def test_a_source_that_changes_is_an_error(change, gpt2):
    path = gpt2 / "model.safetensors"
    tensors = library_loader.LibraryLoader()(SourceFile(path))
    assert np.array_equal(tensors[WTE].load(), weights(GPT2)[WTE])
    if change == "truncated":
        os.truncate(path, 5000)
    else:
        (write_model(Path("other"), GPT2) / path.name).replace(path)
    with pytest.raises(GptmapError, match="changed"):
        tensors[WTE].load()


@pytest.mark.skipif(CAN_MAP_ONLY, reason="this safetensors can only map a file")
def test_a_truncation_of_the_open_file_is_no_signal(gpt2, monkeypatch):
    path = gpt2 / "model.safetensors"
    safe_open = library_loader.safetensors.safe_open
    tensors = library_loader.LibraryLoader()(SourceFile(path))

    def open_and_truncate(*arguments, **options):
        file = safe_open(*arguments, **options)
        os.truncate(path, 5000)
        return file

    monkeypatch.setattr(library_loader.safetensors, "safe_open", open_and_truncate)
    with pytest.raises(GptmapError, match="changed"):
        tensors["transformer.ln_f.weight"].load()


def test_each_matrix_is_found_among_tensors_of_any_kind():
    kinds = (torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
    shapes = ((), (0, 3), (3,), (3, 5))
    saved = {
        f"{shape} {kind}": (torch.rand(shape, generator=torch.Generator().manual_seed(len(shape))) * 9).to(kind)
        for kind in kinds
        for shape in shapes
    }
    save_torch_file(saved, "mixed.safetensors")
    loaded = library_loader.LibraryLoader()(SourceFile(Path("mixed.safetensors")))
    assert [name for name in saved if not torch.equal(loaded[name].load(), saved[name].float())] == []


def test_a_torch_file_gets_a_note(convert):
    source = write_config(Path("source"), GPT2)
    torch.save(torch_weights(GPT2), source / "pytorch_model.bin")
    result = gptmap.verify(convert(source, tp=2), source)
    assert result
    assert ["converter's own reader" in note for note in result.notes] == [True]


def test_a_live_model_and_the_random_state_are_left_as_they_were(convert):
    model = live_model(GPTJ)
    before = parameters(model)
    random_state = torch.get_rng_state()
    assert gptmap.verify(convert(model, tp=2, quantize_group=16), model)
    assert all(np.array_equal(array, before[name]) for name, array in parameters(model).items())
    assert torch.equal(random_state, torch.get_rng_state())
    assert not torch.nn.Linear(1, 1).weight.is_meta


def test_two_names_of_one_tensor_must_agree(convert):
    tensors = weights(T5)
    checkpoint = convert(tensors, config=T5, tp=2)
    source = write_model(Path("source"), T5, {**tensors, "encoder.embed_tokens.weight": tensors["shared.weight"] + 1})
    with pytest.raises(GptmapError, match="both name one tensor"):
        gptmap.verify(checkpoint, source)


def write_adapter(module, inputs, outputs, use_dora=False):
    folder = Path("adapter")
    stem = f"base_model.model.transformer.h.1.{module}"
    shapes = {f"{stem}.lora_A.weight": (4, inputs), f"{stem}.lora_B.weight": (outputs, 4)}
    shapes[f"{stem}.lora_magnitude_vector" if use_dora else f"{stem}.lora_B.bias"] = (outputs,)
    folder.mkdir()
    save_file({name: seeded(name, shape) for name, shape in shapes.items()}, str(folder / "adapter_model.safetensors"))
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "use_dora": use_dora, "lora_bias": not use_dora}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize(("config", "module"), [(GPT2, "mlp.c_fc"), (GPTJ, "mlp.fc_in")])
def test_a_merged_weight_has_its_slack(config, module, use_dora, convert):
    source = write_model(Path("source"), config)
    adapter = write_adapter(module, 64, 256, use_dora)
    assert gptmap.verify(convert(source, tp=2, adapter=adapter), source, adapter=adapter)
    checkpoint = convert(source, tp=2, adapter=adapter, dtype="float32")
    name, right = next(item for item in variables(checkpoint).items() if "1.feed_forward.intermediate.w" in item[0])
    for error, passes in ((1.8e-6, True), (2.2e-6, False)):
        damaged = right.copy()
        damaged[1, 2, 3] += error * (1 + abs(right[1, 2, 3]))
        put_variable(checkpoint, name, damaged)
        assert gptmap.verify(checkpoint, source, adapter=adapter).passed == passes


def test_a_wrong_merge_by_the_converter_does_not_fool_both(gpt2, convert, monkeypatch):
    adapter = write_adapter("mlp.c_fc", 64, 256)
    monkeypatch.setattr(LowRankSum, "block", lambda self, rows, columns: self.base.block(rows, columns))
    assert "c_fc.weight" in gptmap.verify(convert(gpt2, tp=2, adapter=adapter), gpt2, adapter=adapter).failures[0]
