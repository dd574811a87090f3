from mnli_finetuning import mnli_finetuning
from mnli_inference import mnli_inference
from utils.setup import gpt_config_setup


def training(config):
    session = mnli_finetuning(config)
    with session:
        session.run()
        session.run()
    return session


def main():
    config, *_ = gpt_config_setup("config/absent.yml", "release", "huge", hf_model_setup=True)
    train_session = training(config)
    config.model.eval = True
    config.execution.data_parallel = 3  # which no longer divides the batch
    val_session = mnli_inference(config)
    val_session.load_from_session(train_session)
    with val_session:
        val_session.run()
    if config.checkpoint.save:
        val_session.save_checkpoint(config.checkpoint.save)


if __name__ == "__main__":
    main()
