# The stage before staged_finetune.yaml. pretrained.safetensors, beside this file, is its result:
#   expkit train configs/stages/pretrain.yaml --dir runs/pretrain
#   expkit export weights runs/pretrain configs/stages/pretrained.safetensors --force
model: {_target_: expkit.examples.staged.Staged, outputs: 64}

data:
  train: {_target_: expkit.examples.digits.digits, split: train}
  val: {_target_: expkit.examples.digits.digits, split: val}
  batch_size: 64

optim:
  lr: 5e-3
  schedule: {kind: cosine, warmup: 50}

train:
  task: {_target_: expkit.examples.staged.Inpaint}
  steps: 4000
  val_every: 1000
