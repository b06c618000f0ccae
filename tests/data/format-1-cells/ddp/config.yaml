data:
  batch_size: 6
optim:
  _target_: torch.optim.SGD
  lr: 0.05
  momentum: 0.9
train:
  steps: 10
  accumulate: 2
  val_every: 5
  ema:
    decay: 0.9
  freeze: [body.1]
run:
  devices: cpu
  threads: 1
  tensorboard: false
  nproc: 3
