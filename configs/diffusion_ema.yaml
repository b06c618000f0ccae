# Diffusion on the digits: a layered config, averaged weights, a rate scaled by the batch, bf16 and sample images.
_base_: base/diffusion.yaml

model:
  params:
    denoiser_config:
      params: {width: 192}

data:
  batch_size: 128

optim:
  lr: 5e-4  # for a batch of 32
  base_batch: 32

train:
  steps: 2000
  val_every: 500
  ema: {decay: 0.995}
  callbacks:
    - target: expkit.examples.diffusion.ShowSamples

run:
  precision: bf16
  checkpoint: {monitor: val_ema/loss}
