from graphs import train
from pretraining import pretraining
from utils.setup import gpt_config_setup


def pretraining(config, session, pretrained):  # noqa: F811
    loop = train(config, session, pretrained)
    with session:
        loop()


def main():
    config, _, pretrained = gpt_config_setup("config/absent.yml", "release", "huge", hf_model_setup=True)
    pretraining(config, pretraining(config), pretrained)


if __name__ == "__main__":
    main()
