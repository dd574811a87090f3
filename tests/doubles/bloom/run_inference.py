import probe
from inference import inference
from modelling.bloom_lm import BloomLMHeadModelTP2D
from utils.setup import bloom_config_setup


def tokenize_initial(prompt, tokenizer):
    probe.seen["prompt"] = prompt
    probe.seen["pad"] = tokenizer.pad_token_id


def main():
    config, _, pretrained, tokenizer = bloom_config_setup("config/absent.yml", "release", "huge", hf_model_setup=True)
    session = inference(config)
    assert bool(pretrained) != bool(config.execution.memmap_dir)
    if pretrained:
        session.write_variables_data(BloomLMHeadModelTP2D.hf_mapping(config, session.state, pretrained))
    while True:
        prompt = input("> ")
        tokenize_initial(prompt, tokenizer)


if __name__ == "__main__":
    main()
