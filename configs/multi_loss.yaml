# Denoising photographs with a weighted sum of losses. The best checkpoint goes by PSNR.
model: {_target_: expkit.examples.restoration.Denoiser, channels: 24}

data:
  train: {_target_: expkit.examples.restoration.NoisyPatches, split: train}
  val: {_target_: expkit.examples.restoration.NoisyPatches, split: val}
  batch_size: 16

optim:
  lr: 3e-3
  schedule: {kind: cosine, warmup: 20, floor: 0.02}

train:
  task: {_target_: expkit.examples.restoration.Restore}
  steps: 1200
  val_every: 200
  val_first: true
  losses:
    - {name: l1, fn: torch.nn.L1Loss, inputs: [restored, clean], weight: 1.0}
    - {name: mse, fn: torch.nn.functional.mse_loss, inputs: [restored, clean], weight: 10.0}
    - {name: edge, fn: expkit.examples.restoration.edge_loss, inputs: [restored, clean], weight: 0.2}
  callbacks:
    - _target_: expkit.examples.restoration.ShowRestored

run:
  checkpoint: {monitor: val/psnr, mode: max}
