from api.pipeline import DollyPipeline
from transformers import AutoTokenizer
from utils.setup import dolly_config_setup


def run_inference_popxl(config, tokenizer, hf_model, sequence_length=None):
    config.model.sequence_length = sequence_length or config.model.sequence_length
    pipe = DollyPipeline(config, hf_dolly_checkpoint=hf_model, tokenizer=tokenizer)
    while True:
        prompt = input("> ")
        pipe(prompt)


def main():
    config, _, pretrained = dolly_config_setup("config/absent.yml", "release", "huge", hf_model_setup=True)
    run_inference_popxl(config, AutoTokenizer.from_pretrained("a/gated-model"), pretrained, sequence_length=512)


if __name__ == "__main__":
    main()
