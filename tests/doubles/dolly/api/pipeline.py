import probe
from inference import inference
from modelling.hf_mapping import hf_mapping_lm_tp


class DollyPipeline:
    def __init__(
        self, config, hf_dolly_checkpoint, tokenizer, prompt_format: str = "### {instruction}", end_key: str = "### End"
    ):
        session = inference(config)
        session.write_variables_data(hf_mapping_lm_tp(config, session, hf_dolly_checkpoint))
        (probe.seen["end"],) = tokenizer.encode(end_key)
        self.prompt_format = prompt_format

    def __call__(self, prompt):
        probe.seen["prompt"] = self.prompt_format.format(instruction=prompt)
