class BloomLMHeadModelTP2D:
    @staticmethod
    def hf_mapping(config, variables, hf_model):
        return {variables: hf_model.transformer}
