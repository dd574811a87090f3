from finetuning import finetuning
from graphs import train
from utils.setup import gptj_config_setup


def main():
    config, _, pretrained = gptj_config_setup("config/absent.yml", "release", "huge", hf_model_setup=True)
    train(config, finetuning(config), pretrained)()


if __name__ == "__main__":
    main()
