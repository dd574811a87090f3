def hf_mapping_lm_tp(config, session, pretrained):
    return {session.state: pretrained.transformer}
