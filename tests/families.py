"""Small models of each family. Names and shapes are spelled out here, apart from gptmap's tables."""

import zlib
from functools import lru_cache

import numpy as np

SMALL = {"n_positions": 40, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
GPT2 = {"model_type": "gpt2", "vocab_size": 131, **SMALL}
GPTJ = {"model_type": "gptj", "vocab_size": 132, "rotary_dim": 8, **SMALL}
CLASSIFIER = {**GPT2, "vocab_size": 134, "pad_token_id": 131, "architectures": ["GPT2ForSequenceClassification"]}
NEWER = {"vocab_size": 131, "hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 40}
LLAMA = {"model_type": "llama", **NEWER, "intermediate_size": 88, "num_attention_heads": 8, "num_key_value_heads": 4}
GPTNEOX = {"model_type": "gpt_neox", **NEWER, "intermediate_size": 256, "num_attention_heads": 4}
GPTNEOX["hidden_act"] = "gelu_new"
T5 = {"model_type": "t5", "vocab_size": 132, "d_model": 64, "d_kv": 12, "d_ff": 88, "num_layers": 2, "num_heads": 4}
T5.update(feed_forward_proj="gated-gelu", tie_word_embeddings=False, decoder_start_token_id=0)
BLOOM = {"model_type": "bloom", "vocab_size": 128, "hidden_size": 64, "n_layer": 2, "n_head": 4}

FAMILIES = {"gpt2": GPT2, "gptj": GPTJ, "llama": LLAMA, "gptneox": GPTNEOX, "t5": T5, "bloom": BLOOM}
LM_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "gptj": "GPTJForCausalLM",
    "llama": "LlamaForCausalLM",
    "gpt_neox": "GPTNeoXForCausalLM",
    "t5": "T5ForConditionalGeneration",
    "bloom": "BloomForCausalLM",
}
LAYOUTS = {  # all but the two-dimensional one of GPT-2
    **dict.fromkeys(("gpt2-model", "gpt2-generation", "gpt2-pretraining", "gpt2-classification"), GPT2),
    **{f"{name}-{kind}": FAMILIES[name] for name in list(FAMILIES)[1:] for kind in ("model", "lm")},
}


def seeded(name, shape):
    """Biases and norms are random too: zeros and ones would hide a swap."""
    return _draw(name, shape).copy()


@lru_cache(maxsize=2000)  # seeding a generator takes longer than converting the tensor
def _draw(name, shape):
    values = np.float32(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape) * 0.1)
    is_gain = ("ln_" in name or "norm" in name) and name.endswith("weight")
    return values + np.float32(1) if is_gain else values


def weights(config):
    """The language model's, as its file names them."""
    return {name: seeded(name, shape) for name, shape in SHAPES[config["model_type"]](config).items()}


def _modules(prefix, shapes, bias_axis=None):
    tensors = {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}
    if bias_axis is not None:
        tensors.update({f"{prefix}{name}.bias": (shape[bias_axis],) for name, shape in shapes.items()})
    return tensors


def _layers(prefix, count, layer):
    return {f"{prefix}{number}.{name}": shape for number in range(count) for name, shape in layer.items()}


def _gpt2(config):
    h = config["n_embd"]
    v = config["vocab_size"]
    f = config.get("n_inner", 4 * h)
    layer = {"ln_1": (h,), "attn.c_attn": (h, 3 * h), "attn.c_proj": (h, h)}
    layer.update({"ln_2": (h,), "mlp.c_fc": (h, f), "mlp.c_proj": (f, h)})
    is_trained = "pad_token_id" in config and "GPT2ForSequenceClassification" in config.get("architectures", ())
    return {
        **_modules("transformer.", {"wte": (v, h), "wpe": (config["n_positions"], h)}),
        **_layers("transformer.h.", config["n_layer"], _modules("", layer, bias_axis=-1)),
        **_modules("transformer.", {"ln_f": (h,)}, bias_axis=0),
        **({"score.weight": (3, h)} if is_trained else {}),
    }


def _gptj(config):
    h = config["n_embd"]
    v = config["vocab_size"]
    f = config.get("n_inner", 4 * h)
    layer = _modules("", {"ln_1": (h,), "mlp.fc_in": (f, h), "mlp.fc_out": (h, f)}, bias_axis=0)
    layer.update(_modules("attn.", {f"{name}_proj": (h, h) for name in ("q", "k", "v", "out")}))
    return {
        "transformer.wte.weight": (v, h),
        **_layers("transformer.h.", config["n_layer"], layer),
        **_modules("", {"transformer.ln_f": (h,), "lm_head": (v, h)}, bias_axis=0),
    }


def _llama(config):
    h, f, v, heads = (config[key] for key in ("hidden_size", "intermediate_size", "vocab_size", "num_attention_heads"))
    kv = h // heads * config.get("num_key_value_heads", heads)
    layer = _modules("self_attn.", {"q_proj": (h, h), "k_proj": (kv, h), "v_proj": (kv, h), "o_proj": (h, h)})
    layer.update(_modules("mlp.", {"gate_proj": (f, h), "up_proj": (f, h), "down_proj": (h, f)}))
    layer.update(_modules("", {"input_layernorm": (h,), "post_attention_layernorm": (h,)}))
    return {
        **_modules("model.", {"embed_tokens": (v, h), "norm": (h,)}),
        **_layers("model.layers.", config["num_hidden_layers"], layer),
        **({} if config.get("tie_word_embeddings") else {"lm_head.weight": (v, h)}),
    }


def _interleaved_layer(attention, h, f):
    layer = {"input_layernorm": (h,), f"{attention}.query_key_value": (3 * h, h), f"{attention}.dense": (h, h)}
    layer.update({"post_attention_layernorm": (h,), "mlp.dense_h_to_4h": (f, h), "mlp.dense_4h_to_h": (h, f)})
    return _modules("", layer, bias_axis=0)


def _gptneox(config):
    h = config["hidden_size"]
    v = config["vocab_size"]
    layer = _interleaved_layer("attention", h, config["intermediate_size"])
    return {
        "gpt_neox.embed_in.weight": (v, h),
        **_layers("gpt_neox.layers.", config["num_hidden_layers"], layer),
        **_modules("gpt_neox.", {"final_layer_norm": (h,)}, bias_axis=0),
        **({} if config.get("tie_word_embeddings") else {"embed_out.weight": (v, h)}),
    }


def _t5(config):
    h = config["d_model"]
    f = config["d_ff"]
    heads = config["num_heads"]
    inner = heads * config["d_kv"]
    attention = {"q": (inner, h), "k": (inner, h), "v": (inner, h), "o": (h, inner)}
    parts = {"SelfAttention": attention, "EncDecAttention": attention}
    parts["DenseReluDense"] = {"wi_0": (f, h), "wi_1": (f, h), "wo": (h, f)}
    shapes = _modules("", dict.fromkeys(("shared", "lm_head"), (config["vocab_size"], h)))
    for stack, names in (("encoder", ["SelfAttention", "DenseReluDense"]), ("decoder", list(parts))):
        layer = {}
        for place, name in enumerate(names):
            layer.update(_modules(f"layer.{place}.{name}.", parts[name]), **{f"layer.{place}.layer_norm.weight": (h,)})
        shapes.update(_layers(f"{stack}.block.", config["num_layers"], layer))
        buckets = config.get("relative_attention_num_buckets", 32)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = (buckets, heads)
        shapes[f"{stack}.final_layer_norm.weight"] = (h,)
    return shapes


def _bloom(config):
    h = config["hidden_size"]
    return {
        "transformer.word_embeddings.weight": (config["vocab_size"], h),
        **_layers("transformer.h.", config["n_layer"], _interleaved_layer("self_attention", h, 4 * h)),
        **_modules("transformer.", {"word_embeddings_layernorm": (h,), "ln_f": (h,)}, bias_axis=0),
    }


SHAPES = {"gpt2": _gpt2, "gptj": _gptj, "llama": _llama, "gpt_neox": _gptneox, "t5": _t5, "bloom": _bloom}
