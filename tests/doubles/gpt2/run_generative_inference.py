from generative_inference import generative_inference
from modelling.hf_mapping import hf_mapping_lm_tp
from utils.setup import gpt_config_setup


def run_inference_hf(model):
    model([1, 2, 3])


def main():
    config, _, pretrained = gpt_config_setup("config/absent.yml", "release", "huge", hf_model_setup=True)
    if pretrained:
        run_inference_hf(pretrained.eval())
    config.model.sequence_length = 12
    session = generative_inference(config)
    session.write_variables_data(hf_mapping_lm_tp(config, session, pretrained.half()))


if __name__ == "__main__":
    main()
