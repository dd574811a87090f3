from api.pipeline import LlamaPipeline
from transformers import AutoTokenizer
from utils.setup import llama_config_setup


def main():
    config, _, pretrained = llama_config_setup("config/absent.yml", "release", "huge", hf_model_setup=True)
    pipe = LlamaPipeline(
        config, hf_llama_checkpoint=pretrained, tokenizer=AutoTokenizer.from_pretrained("a/gated-model")
    )
    while True:
        prompt = input("> ")
        pipe(prompt)


if __name__ == "__main__":
    main()
