"""Helpers for writing models, running commands and reading their output."""

import atexit
import contextlib
import io
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from families import CLASSIFIER, GPT2, GPTJ, LAYOUTS, LM_CLASSES, seeded, weights  # noqa: F401 (for the tests too)

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
GPTMAP = [sys.executable, "-m", "gptmap"]


def unpack_runs():
    """The saved runs side by side, with the config of the data-parallel ones."""
    folder = Path(tempfile.mkdtemp(prefix="gptmap-runs-"))
    atexit.register(shutil.rmtree, folder)
    shutil.copy(DATA / "runs" / "config.json", folder)
    for archive in (DATA / "runs").glob("*.tar.gz"):
        shutil.unpack_archive(str(archive), folder)
    return folder


RUNS = unpack_runs()

WTE = "transformer.wte.weight"
PATCHED = {"patched_script": True}  # GPT-2's scripts need a patch to load optimizer state


def torch_weights(config):
    import torch

    return {name: torch.from_numpy(array) for name, array in weights(config).items()}


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_model(folder, config, tensors=None):
    tensors = weights(config) if tensors is None else tensors
    contiguous = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    save_file(contiguous, str(write_config(folder, config) / "model.safetensors"), {"format": "pt"})
    return folder


def write_tokenizer(folder):
    """257 tokens: the bytes, and the end of text."""
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    return folder


def blank_model(config, class_name=None):
    import transformers

    class_name = class_name or config.get("architectures", [LM_CLASSES[config["model_type"]]])[0]
    if not hasattr(transformers, class_name):
        pytest.skip(f"transformers {transformers.__version__} has no {class_name}")
    model_class = getattr(transformers, class_name)
    labels = {"num_labels": 3} if "Classification" in model_class.__name__ else {}
    return model_class(model_class.config_class(**{**labels, **config})).eval()


def live_model(config):
    import torch

    model = blank_model(config)
    values = torch_weights(config)
    if "embed_out.weight" in values:  # transformers 5 has another name for it
        values["lm_head.weight"] = values["embed_out.weight"]
    if config["model_type"] == "t5":  # transformers 5 ties every new one
        model.lm_head.weight = torch.nn.Parameter(values["lm_head.weight"])
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(values[name])
    return model


def parameters(model):
    return {name: parameter.detach().float().numpy().copy() for name, parameter in model.named_parameters()}


def exported(folder):
    return {name: array for file in folder.glob("*.safetensors") for name, array in load_file(str(file)).items()}


def variables(folder):
    """Read with numpy, as TaskSession does."""
    found = {}
    for file in (folder / "model").glob("*.npz"):
        with np.load(file) as archive:
            found[file.stem] = archive[file.stem]
    return found


def put_variable(folder, name, array):
    np.savez(folder / "model" / f"{name}.npz", **{name: array})


def session_arrays(session):
    return {name: array.copy() for name, array in session.get_named_tensors_data().to_dict().items()}


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same(found, expected):
    """The same names, dtypes, shapes and bits."""
    assert sorted(found) == sorted(expected)
    assert found
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


def rounded(tensors, dtype="float16"):
    return {name: array.astype(dtype) for name, array in tensors.items()}


def application(config, tp=4, dtype="float16", vocab=None, **execution):
    """An application's live config."""
    attention = SimpleNamespace(heads=config["n_head"])
    embedding = SimpleNamespace(vocab_size=vocab or config["vocab_size"])
    if config["model_type"] == "gptj":
        attention.rotary_dim = config["rotary_dim"]
        attention.rotary_positional_embeddings_base = 10000
    else:
        embedding.max_positional_length = config["n_positions"]
    model = SimpleNamespace(layers=config["n_layer"], hidden_size=config["n_embd"], attention=attention)
    model.embedding = embedding
    model.dtype = SimpleNamespace(as_numpy=lambda: np.dtype(dtype).type)
    degrees = {} if "tensor_parallel_1" in execution else {"tensor_parallel": tp}
    return SimpleNamespace(model=model, execution=SimpleNamespace(**degrees, **execution))


def cli(*arguments):
    """Run a command in this process. A traceback would be an exception here."""
    from gptmap.cli import app

    out = io.StringIO()
    err = io.StringIO()
    status = None
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            app([str(argument) for argument in arguments], prog_name="gptmap")
        except SystemExit as stop:
            status = stop.code
    # Few small models have a tokenizer, so that warning is kept apart from the others.
    others, count = re.subn("warning: The export has no tokenizer.*\n", "", err.getvalue())
    return SimpleNamespace(
        status=status, out=out.getvalue(), err=others, lacks_tokenizer=bool(count), all_err=err.getvalue()
    )


def succeeds(*arguments):
    result = cli(*arguments)
    assert result.status == 0, result.err + result.out
    return result


def assert_refused(command, source, *options, saying):
    """Exit status 2, a message with these words, and nothing written."""
    before = sorted(Path().iterdir())
    result = cli(command, source, "refused", *options)
    assert result.status == 2, result.out
    for words in [saying] if isinstance(saying, str) else saying:
        assert words in result.err
    assert sorted(Path().iterdir()) == before


def flags():
    """Each command's arguments and flags."""
    from gptmap.cli import app

    return {name: [parameter.opts[0] for parameter in command.params] for name, command in app.commands.items()}


def logits(model, count=20):
    """Of a transformers model or its folder, in float32."""
    import torch
    import transformers

    if isinstance(model, Path):
        class_name = json.loads((model / "config.json").read_text())["architectures"][0]
        model = getattr(transformers, class_name).from_pretrained(model)
    ids = (torch.arange(count)[None] * 7 + 1) % model.config.vocab_size
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.float().eval()(ids, **decoder).logits[0].numpy()


def manifest(folder):
    return json.loads((folder / "gptmap.json").read_text())
