# The model and data that diffusion_ema.yaml builds on, in the target/params style.
model:
  target: expkit.examples.diffusion.Diffusion
  params:
    sampling_steps: 30
    denoiser_config:
      target: expkit.examples.diffusion.MlpDenoiser
      params: {width: 128, depth: 3}

data:
  train: {target: expkit.examples.digits.digits, params: {split: train}}
  val: {target: expkit.examples.digits.digits, params: {split: val}}
  batch_size: 32

train:
  task: {target: expkit.examples.diffusion.Denoise}
