# A small network on scikit-learn's handwritten digits. Nothing is downloaded.
model:
  _target_: expkit.examples.digits.Mlp
  width: 128
  dropout: 0.1

data:
  train: {_target_: expkit.examples.digits.digits, split: train}
  val: {_target_: expkit.examples.digits.digits, split: val}
  batch_size: 48  # over all ranks together

optim:
  _target_: torch.optim.AdamW
  lr: 3e-3
  weight_decay: 0.01
  schedule: {kind: cosine, warmup: 30}

train:
  steps: 1000
  val_every: 100

run:
  seed: 0
  checkpoint: {every: 200, monitor: val/accuracy, mode: max}
