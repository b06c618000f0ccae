# Two convolutions on Fashion-MNIST: from `root`, from Debian's dataset-fashion-mnist, or downloaded.
root: null

model: {_target_: expkit.examples.fashion.Cnn, channels: 32, dropout: 0.3}

data:
  train: {_target_: expkit.examples.fashion.fashion, split: train, root: "${root}"}
  val: {_target_: expkit.examples.fashion.fashion, split: test, root: "${root}"}
  batch_size: 128

optim:
  lr: 3e-3
  weight_decay: 0.05
  no_decay: true
  schedule: {kind: cosine, warmup: 200}

train:
  epochs: 5
  log_every: 5

run:
  checkpoint: {monitor: val/accuracy, mode: max}
