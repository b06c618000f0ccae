# A classifier on a pretrained encoder: a rate per part, OneCycle, and a metric over the whole validation set.
model: {_target_: expkit.examples.staged.Staged, outputs: 10}

data:
  train: {_target_: expkit.examples.digits.digits, split: train}
  val: {_target_: expkit.examples.digits.digits, split: val}
  batch_size: 48

optim:
  lr: 2e-2
  groups:
    - {name: encoder, match: encoder, lr: 5e-3}
  scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR}

train:
  task: {_target_: expkit.examples.staged.Classify}
  epochs: 20
  init:
    path: configs/stages/pretrained.safetensors  # or a run of stages/pretrain.yaml
    ignore: [head]

run:
  checkpoint: {monitor: val/f1, mode: max}
