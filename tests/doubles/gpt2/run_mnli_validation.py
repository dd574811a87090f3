import probe
from mnli_inference import mnli_inference
from transformers import GPT2Tokenizer
from utils.setup import gpt_config_setup


def main():
    config, *_ = gpt_config_setup("config/absent.yml", "release", "huge")
    if config.checkpoint.load is None:
        raise ValueError("Give a checkpoint.")
    tokenizer = GPT2Tokenizer.from_pretrained("a/gated-model")
    tokenizer.add_special_tokens({"pad_token": "<|pad|>", "sep_token": "<|sep|>", "cls_token": "<|cls|>"})
    probe.seen["ids"] = tokenizer.encode("!<|sep|>!<|cls|>")
    mnli_inference(config).load_checkpoint(config.checkpoint.load)


if __name__ == "__main__":
    main()
