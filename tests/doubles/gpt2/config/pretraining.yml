release:
  pod16:
    model: {layers: 99}
    training: {global_batch_size: 64, steps: 3}
    execution: {tensor_parallel: 4, data_parallel: 4, io_tiles: 128}
