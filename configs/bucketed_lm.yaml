# A character model on sentences of all lengths: batches by token budget, accumulation weighted by tokens,
# no decay on norms and biases, and early stopping.
model: {_target_: expkit.examples.language.CharModel, width: 192}

data:
  train: {_target_: expkit.examples.language.sentences, split: train}
  val: {_target_: expkit.examples.language.sentences, split: val}
  collate: expkit.examples.language.pad
  max_tokens: 1600  # padded, over all ranks together
  buckets: 8

optim:
  lr: 6e-3
  weight_decay: 0.1
  no_decay: true
  schedule: {kind: linear, warmup: 20}

train:
  task: {_target_: expkit.examples.language.NextToken}
  epochs: 6
  accumulate: 2
  clip_norm: 1.0
  val_every: 0.5 epoch
  early_stop: {patience: 4, threshold: 0.005}
