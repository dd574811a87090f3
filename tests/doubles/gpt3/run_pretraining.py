from graphs import train
from pretraining import pretraining
from utils.setup import gpt_config_setup


def main():
    config, _, pretrained = gpt_config_setup("config/absent.yml", "release", "huge", hf_model_setup=True)
    session = pretraining(config)
    loop = train(config, session, pretrained)
    with session:
        loop()


if __name__ == "__main__":
    main()
