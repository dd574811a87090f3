import config as package
import probe
from utils.simple_parsing_tools import parse_args_with_presets


def config_setup(config_file, presets_key, default, hf_model_setup=False, CLI_args=None):
    config_class = next(value for name, value in vars(package).items() if name.endswith("Config") and name != "Config")
    config, parsed = parse_args_with_presets(
        config_class, config_file, presets_key, default, lambda parser: parser.add_argument("--log_level"), CLI_args
    )
    probe.seen["config"] = config
    assert not hf_model_setup, "This would download a model."
    return config, parsed, None


def bloom_config_setup(config_file, presets_key, default, hf_model_setup=False, hf_tokenizer_setup=None):
    if hf_tokenizer_setup is not False:
        raise KeyError(default)
    return (*config_setup(config_file, presets_key, default, hf_model_setup), None)


gpt_config_setup = gptj_config_setup = t5_config_setup = llama_config_setup = dolly_config_setup = config_setup
