from glob import glob

import probe
from inference import inference
from utils.setup import t5_config_setup


def main():
    config, *_ = t5_config_setup("config/absent.yml", "release", "huge")
    assert config.checkpoint.load is not None
    session = inference(config)
    probe.seen["validated"] = []
    for folder in sorted(glob(config.checkpoint.load)):
        session.load_checkpoint(folder, "none")
        arrays = session.get_named_tensors_data().to_dict()
        probe.seen["validated"].append({name: array.copy() for name, array in arrays.items()})


if __name__ == "__main__":
    main()
