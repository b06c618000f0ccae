# Spelling words backwards from a loader with no length and uneven shards, with an inverse square root rate.
model: {_target_: expkit.examples.seq2seq.Speller, width: 96}

data:
  train: {_target_: expkit.examples.seq2seq.WordLoader, split: train, batch_size: 32}
  val: {_target_: expkit.examples.seq2seq.WordLoader, split: val, batch_size: 32}

optim:
  lr: 8e-3
  schedule: {kind: inverse_sqrt, warmup: 100}

train:
  task: {_target_: expkit.examples.seq2seq.Spell}
  steps: 2500
  clip_norm: 1.0
  val_every: 100
  early_stop: {patience: 5}

run:
  checkpoint: {monitor: val/word_accuracy, mode: max}
