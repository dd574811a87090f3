from inference import inference
from modelling.hf_mapping import hf_mapping_lm_tp
from transformers import GPTJForCausalLM
from utils.setup import gptj_config_setup


def main():
    config, *_ = gptj_config_setup("config/absent.yml", "release", "huge")
    session = inference(config)
    with session:
        session.write_variables_data(
            hf_mapping_lm_tp(config, session, GPTJForCausalLM.from_pretrained("a/large-model"))
        )
        if config.checkpoint.load:
            session.load_checkpoint(config.checkpoint.load)


if __name__ == "__main__":
    main()
