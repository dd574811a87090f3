import probe
from inference import inference
from modelling.hf_mapping import hf_mapping_lm_tp


class LlamaPipeline:
    def __init__(self, config, hf_llama_checkpoint, tokenizer, prompt_format: str = "[INST] {prompt} [/INST]"):
        session = inference(config)
        session.write_variables_data(hf_mapping_lm_tp(config, session, hf_llama_checkpoint))
        tokenizer.pad_token_id = 0
        self.tokenizer = tokenizer
        self.prompt_format = prompt_format

    def __call__(self, prompt):
        probe.seen["prompt"] = self.prompt_format.format(prompt=prompt)
        probe.seen["pad"] = self.tokenizer.pad_token_id
        self.decoded_result = [prompt]
        probe.seen["latency"] = 1 / len(prompt)
