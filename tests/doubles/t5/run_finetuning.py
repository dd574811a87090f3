import probe
from finetuning import finetuning
from graphs import train
from transformers import AutoTokenizer
from utils.setup import t5_config_setup


def main():
    config, _, pretrained = t5_config_setup("config/absent.yml", "release", "huge", hf_model_setup=True)
    probe.seen["ids"] = AutoTokenizer.from_pretrained("a/gated-model")("!", padding="max_length")["input_ids"]
    session = finetuning(config)
    loop = train(config, session, pretrained)
    with session:
        loop()


if __name__ == "__main__":
    main()
