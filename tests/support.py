"""Small models and helpers. Shapes and names are spelled out here, apart from gptmap's tables."""

import contextlib
import io
import json
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
GPTMAP = [sys.executable, "-m", "gptmap"]

SMALL = {"n_positions": 40, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
GPT2 = {"model_type": "gpt2", "vocab_size": 131, **SMALL}
GPTJ = {"model_type": "gptj", "vocab_size": 132, "rotary_dim": 8, **SMALL}
CLASSIFIER = {**GPT2, "vocab_size": 134, "pad_token_id": 131, "architectures": ["GPT2ForSequenceClassification"]}
LAYOUTS = {
    **dict.fromkeys(("gpt2-model", "gpt2-generation", "gpt2-pretraining", "gpt2-classification"), GPT2),
    **dict.fromkeys(("gptj-model", "gptj-lm"), GPTJ),
}
WTE = "transformer.wte.weight"


def seeded(name, shape):
    """Biases and layer norms are random too: zeros and ones would hide a swap."""
    values = np.float32(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape) * 0.1)
    is_gain = "ln_" in name and name.endswith("weight")
    return values + np.float32(1) if is_gain else values


def weights(config):
    h, v = config["n_embd"], config["vocab_size"]
    f = config.get("n_inner", 4 * h)
    if config["model_type"] == "gpt2":
        outer = {"transformer.wpe.weight": (config["n_positions"], h)}
        modules = {"ln_2": (h,), "attn.c_attn": (h, 3 * h), "attn.c_proj": (h, h)}
        modules.update({"mlp.c_fc": (h, f), "mlp.c_proj": (f, h)})
        block = {f"{name}.bias": shape[-1:] for name, shape in modules.items()}
    else:
        outer = {"lm_head.weight": (v, h), "lm_head.bias": (v,)}
        modules = {
            "mlp.fc_in": (f, h),
            "mlp.fc_out": (h, f),
            **{f"attn.{n}_proj": (h, h) for n in ("q", "k", "v", "out")},
        }
        block = {"mlp.fc_in.bias": (f,), "mlp.fc_out.bias": (h,)}
    block.update(
        {f"{name}.weight": shape for name, shape in modules.items()}, **{"ln_1.weight": (h,), "ln_1.bias": (h,)}
    )
    shapes = {WTE: (v, h), "transformer.ln_f.weight": (h,), "transformer.ln_f.bias": (h,), **outer}
    shapes.update({f"transformer.h.{n}.{name}": s for n in range(config["n_layer"]) for name, s in block.items()})
    if "pad_token_id" in config and "GPT2ForSequenceClassification" in config.get("architectures", ()):
        shapes["score.weight"] = (3, h)
    return {name: seeded(name, shape) for name, shape in shapes.items()}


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
    return folder


def blank_model(config, class_name=None):
    import transformers

    default = {"gpt2": "GPT2LMHeadModel", "gptj": "GPTJForCausalLM"}[config["model_type"]]
    model_class = getattr(transformers, class_name or config.get("architectures", [default])[0])
    labels = {"num_labels": 3} if "Classification" in model_class.__name__ else {}
    return model_class(model_class.config_class(**{**labels, **config})).eval()


def live_model(config):
    import torch

    model, values = blank_model(config), torch_weights(config)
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
        attention.rotary_dim, attention.rotary_positional_embeddings_base = config["rotary_dim"], 10000
    else:
        embedding.max_positional_length = config["n_positions"]
    model = SimpleNamespace(layers=config["n_layer"], hidden_size=config["n_embd"], attention=attention)
    model.embedding, model.dtype = embedding, SimpleNamespace(as_numpy=lambda: np.dtype(dtype).type)
    degrees = {} if "tensor_parallel_1" in execution else {"tensor_parallel": tp}
    return SimpleNamespace(model=model, execution=SimpleNamespace(**degrees, **execution))


def cli(*arguments):
    """Run a command in this process. A traceback would be an exception here."""
    from gptmap.cli import app

    out, err, status = io.StringIO(), io.StringIO(), None
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            app([str(argument) for argument in arguments], prog_name="gptmap")
        except SystemExit as stop:
            status = stop.code
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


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
    import typer.main

    from gptmap.cli import app

    commands = typer.main.get_command(app).commands
    return {name: [parameter.opts[0] for parameter in command.params] for name, command in commands.items()}
