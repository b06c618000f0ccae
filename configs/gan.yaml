# A GAN on the digits: two models, and two optimizers that take turns within one step.
model:
  generator: {_target_: expkit.examples.adversarial.Generator}
  critic: {_target_: expkit.examples.adversarial.Critic}

data:
  train: {_target_: expkit.examples.digits.digits, split: train}
  val: {_target_: expkit.examples.digits.digits, split: val}
  batch_size: 64

optim:
  critic: {_target_: torch.optim.Adam, part: critic, lr: 1e-3, betas: [0.5, 0.999]}
  generator: {_target_: torch.optim.Adam, part: generator, lr: 1e-3, betas: [0.5, 0.999]}

train:
  task: {_target_: expkit.examples.adversarial.Adversarial}
  steps: 4000
  val_every: 500
  val_first: true
  callbacks:
    - _target_: expkit.examples.diffusion.ShowSamples

run:
  checkpoint: {monitor: val/distance}
