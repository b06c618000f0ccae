"""Training loops as other projects write them.

A sound one must equal the plain PyTorch loop to rounding, resume bit for bit in mid-epoch and at an epoch's edge, and
get no note. Any other must get a note that names the cause.
"""

import collections
import copy
import math
import random
import re
import time
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same, curves, train_again_from
from idiom_tools import PlainJob, name_of, table
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

import expkit as ek

IDIOMS, idiom = table()
_generator = torch.Generator().manual_seed(0)
DATA = torch.utils.data.TensorDataset(
    torch.randn(32, 4, generator=_generator), torch.randn(32, 1, generator=_generator)
)


def net(*extra, inputs=4, outputs=1):
    torch.manual_seed(inputs + outputs)
    return nn.Sequential(nn.Linear(inputs, 8), *extra, nn.Tanh(), nn.Linear(8, outputs))


def setup(job, model=None, **options):
    model = job.wrap(model or net(), **options)
    opt = Adam(model.parameters(), 0.02)
    job.track(model=model, opt=opt)
    return model, opt


def one_pass(job, **options):
    return job.batches(DATA, batch_size=8, shuffle=False, **options)


def loop(job, **options):
    """Three epochs of four steps."""
    return one_pass(job, epochs=3, **options)


def update(job, opt, loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
    job.log(loss=loss)


def follow(average, model):
    with torch.no_grad():
        for own, parameter in zip(average.parameters(), model.parameters(), strict=True):
            own.lerp_(parameter, 0.1)


def mean_over_ranks(job, value):
    value = value.detach().clone()
    if job.world_size > 1:
        dist.all_reduce(value)
    return value / job.world_size


# Gradients


@idiom(ranks=2)
def gradients_zeroed_in_place(job):
    model, opt = setup(job, nn.ModuleList([net(), net()]))
    for x, y in loop(job):
        opt.zero_grad(set_to_none=False)
        F.mse_loss(model[job.step % 2](x), y).backward()
        opt.step()


@idiom(ranks=2)
def accumulation_by_hand_without_sync(job):
    model, opt = setup(job)
    for x, y in loop(job):
        with job.no_sync(job.step % 4 != 0):
            F.mse_loss(model(x), y).backward()
        if job.step % 4 == 0:
            opt.step()
            opt.zero_grad()


@idiom(ranks=2)
def accumulation_with_layers_that_take_turns(job):
    class LayerDrop(nn.ModuleList):
        def forward(self, x, index):
            return self[index](x)

    model, opt = setup(job, LayerDrop([net(), net()]), find_unused=True)
    for x, y in loop(job, accumulate=2):
        F.mse_loss(model(x, job.step % 2), y).backward()
        if job.updating:
            opt.step()
            opt.zero_grad()


@idiom()
def gradients_zeroed_only_at_an_epochs_head(job):
    model, opt = setup(job)
    for _ in job.epochs(3):
        opt.zero_grad()
        for x, y in one_pass(job):
            F.mse_loss(model(x), y).backward()
            opt.step()


@idiom(ranks=2)
def gan_that_zeroes_after_its_steps(job):
    generator, critic = job.wrap(net(outputs=4)), job.wrap(net())
    opt_g, opt_d = Adam(generator.parameters(), 0.01), Adam(critic.parameters(), 0.01)
    job.track(generator=generator, critic=critic, opt_g=opt_g, opt_d=opt_d)
    for x, _ in loop(job):
        fake = generator(x.flip(1))
        (F.softplus(critic(fake.detach())) + F.softplus(-critic(x))).mean().backward()
        opt_d.step()
        opt_d.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        opt_g.step()
        opt_g.zero_grad()


@idiom()
def discriminator_that_starts_late(job):
    model, opt = setup(job)
    critic = job.wrap(net(inputs=1))
    opt_d = Adam(critic.parameters())
    job.track(critic=critic, opt_d=opt_d)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))
        update(job, opt_d, critic(y).mean() * (job.step > 1000))


@idiom()
def backbone_left_out_of_the_optimizer_but_clipped(job):
    model = job.wrap(net())
    opt = SGD(model[2].parameters(), 0.1)
    job.track(model=model, opt=opt)
    for x, y in loop(job):
        opt.zero_grad()
        F.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        opt.step()


@idiom(ranks=2)
def sharpness_aware_second_pass(job):
    model, opt = setup(job)
    for x, y in loop(job):
        opt.zero_grad()
        F.mse_loss(model(x), y).backward()
        shifts = [0.05 * p.grad for p in model.parameters()]
        torch._foreach_add_([p.data for p in model.parameters()], shifts)
        opt.zero_grad()
        F.mse_loss(model(x), y).backward()
        torch._foreach_sub_([p.data for p in model.parameters()], shifts)
        opt.step()


@idiom(ranks=2)
def gradient_penalty(job):
    model, opt = setup(job)
    for x, y in loop(job):
        output = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        update(job, opt, F.mse_loss(output, y) + (slope.norm(dim=1) - 1).square().mean())


@idiom()
def attack_with_an_optimizer_of_its_own(job):
    model, opt = setup(job)
    for x, y in loop(job):
        delta = torch.zeros_like(x, requires_grad=True)
        attacker = SGD([delta], 0.1, maximize=True)
        F.mse_loss(model(x + delta), y).backward()
        attacker.step()
        update(job, opt, F.mse_loss(model(x + delta.detach()), y))


@idiom()
def lbfgs_with_a_closure(job):
    model = job.wrap(net())
    opt = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2, history_size=3)
    job.track(model=model, opt=opt)
    for x, y in loop(job):

        def closure(x=x, y=y):
            opt.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            return loss

        opt.step(closure)


@idiom(ranks=2)
def update_written_by_hand(job):
    model = job.wrap(net())
    job.track(model=model)
    for x, y in loop(job):
        F.mse_loss(model(x), y).backward()
        if job.step % 4 == 0:
            for parameter in model.parameters():
                parameter.data -= 0.05 * parameter.grad
            model.zero_grad()


@idiom(ranks=2)
def activation_checkpointing(job):
    model, opt = setup(job)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(checkpoint(model, x, use_reentrant=False), y))


# Parameters outside the wrap


@idiom(ranks=2)
def learned_temperature_in_a_dict(job):
    model, scale = job.wrap(net()), nn.Parameter(torch.zeros(()))
    opt = Adam([*model.parameters(), scale], 0.02)
    job.track(model=model, opt=opt, loss={"scale": scale})
    for x, y in loop(job):
        opt.zero_grad()
        F.mse_loss(model(x) * scale.exp(), y).backward()
        nn.utils.clip_grad_norm_(opt.param_groups[0]["params"], 0.1)
        opt.step()


@idiom(ranks=2)
def loss_module_that_the_models_zero_grad_misses(job):
    model, head = job.wrap(net()), net(inputs=1)
    opt = SGD([{"params": model.parameters()}, {"params": head.parameters(), "lr": 0.001}], 0.05)
    job.track(model=model, head=head, opt=opt)
    for x, y in loop(job):
        model.zero_grad()
        F.mse_loss(head(model(x)), y).backward()
        opt.step()


@idiom(ranks=2)
def adapter_added_after_the_wrap(job):
    model = job.wrap(net().requires_grad_(False))
    model.append(nn.Linear(1, 1))
    opt = Adam(model[3].parameters(), 0.02)
    job.track(model=model, opt=opt)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))


@idiom(ranks=2)
def gradients_all_reduced_by_hand(job):
    model = net()
    opt = Adam(model.parameters(), 0.02)
    job.track(model=model, opt=opt)
    for x, y in loop(job):
        opt.zero_grad()
        F.mse_loss(model(x), y).backward()
        for parameter in model.parameters():
            parameter.grad = mean_over_ranks(job, parameter.grad)
        opt.step()


@idiom(ranks=2, note=r"By step 2, .* in `model\.0\.weight`.*no `job\.wrap` covers it")
def model_that_is_never_wrapped(job):
    model = net()
    opt = Adam(model.parameters(), 0.02)
    job.track(model=model, opt=opt)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))


@idiom(ranks=2, note=r"By step 2, .* in `entropy\.log_alpha`.*no `job\.wrap` covers it")
def entropy_weight_with_an_optimizer_of_its_own(job):
    model, opt = setup(job)
    log_alpha = torch.zeros(1, requires_grad=True)
    opt_alpha = SGD([log_alpha], 0.1)
    job.track(entropy={"log_alpha": log_alpha}, opt_alpha=opt_alpha)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))
        update(job, opt_alpha, log_alpha * x.mean())


@idiom(ranks=2, note=r"drifted apart in `model\.2\.weight`.*on some ranks only")
def weights_clamped_on_rank_zero_alone(job):
    model, opt = setup(job)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))
        if job.rank == 0 and job.step == 5:
            model[2].weight.data.clamp_(-0.01, 0.01)


@idiom(ranks=2, note=r"drifted apart in `model\.0\.weight`.*gradient noise")
def noise_added_to_the_gradients(job):
    model, opt = setup(job)
    for x, y in loop(job):
        opt.zero_grad()
        F.mse_loss(model(x), y).backward()
        for parameter in model.parameters():
            parameter.grad += 0.01 * torch.randn_like(parameter)
        opt.step()


# Freezing and growing


@idiom(ranks=2)
def a_group_is_added_in_each_epochs_head(job):
    layers = [*net()]
    model = job.wrap(nn.Sequential(nn.Linear(4, 4), *layers).requires_grad_(False))
    opt = Adam(model[3].requires_grad_().parameters(), 0.02)
    job.track(model=model, opt=opt)
    for epoch in job.epochs(3):
        if epoch:
            opt.add_param_group({"params": model[2 - epoch].requires_grad_().parameters(), "lr": 0.01 / epoch})
        for x, y in one_pass(job):
            update(job, opt, F.mse_loss(model(x), y))


@idiom(ranks=2, overrides=["run.strategy=zero"])
def a_group_is_added_in_mid_epoch_under_zero(job):
    model = job.wrap(net())
    opt = Adam(model[2].parameters(), 0.02)
    job.track(model=model, opt=opt)
    for x, y in loop(job):
        if job.step == 3:
            opt.add_param_group({"params": model[0].parameters(), "weight_decay": 0.1})
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        opt.step()


@idiom()
def parameters_are_appended_to_a_group(job):
    model = job.wrap(net())
    opt = Adam(model[2].parameters(), 0.02)
    job.track(model=model, opt=opt)
    for x, y in loop(job):
        if job.step == 5:
            opt.param_groups[0]["params"] += model[0].parameters()
        update(job, opt, F.mse_loss(model(x), y))


@idiom(note=r"The loop has added `model\.3\.weight`.*cannot be resumed")
def layer_grown_in_the_loop(job):
    model, opt = setup(job)
    for x, y in loop(job):
        if job.step == 5:
            model.append(nn.Linear(1, 1))
        update(job, opt, F.mse_loss(model(x), y))


@idiom(note="SGD optimizer stepped untracked")
def optimizer_replaced_for_the_second_stage(job):
    model, opt = setup(job)
    for x, y in loop(job):
        if job.step == 5:
            opt = SGD(model.parameters(), 0.01, momentum=0.9)
        update(job, opt, F.mse_loss(model(x), y))


@idiom()
def pretrained_weights_loaded_after_tracking(job):
    model, opt = setup(job)
    for parameter in model.parameters():
        parameter.data.fill_(0.1)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))


@idiom(note="No weight has moved in 12 steps.*parameters of another model")
def optimizer_made_for_a_model_that_is_then_copied(job):
    opt = Adam((model := net()).parameters())
    job.track(model=(model := job.wrap(copy.deepcopy(model))), opt=opt)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))


@idiom(note="No weight has moved.*no optimizer has stepped")
def step_is_forgotten(job):
    model, _ = setup(job)
    for x, y in loop(job):
        F.mse_loss(model(x), y).backward()


@idiom(note="No weight has moved.*learning rate is 0")
def warm_up_whose_scheduler_never_steps(job):
    model = job.wrap(net())
    opt = Adam(model.parameters())
    job.track(model=model, opt=opt, sched=lr_scheduler.LambdaLR(opt, lambda step: min(step / 10, 1)))
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))


@idiom(ranks=2, note="12 of the first 12 steps skipped the update")
def distance_whose_gradient_is_nan_at_zero(job):
    model, opt = setup(job)
    for x, _ in loop(job):
        output = model(x)
        job.backward((output - output.detach()).square().sum().sqrt())
        job.update(opt)


# Buffers


@idiom()
def recurrent_state_in_a_buffer_that_is_not_persistent(job):
    model = net()
    model.register_buffer("carry", None, persistent=False)
    model, opt = setup(job, model)
    for x, y in loop(job):
        output = model(x) + (0 if model.carry is None else model.carry)
        model.carry = 0.5 * output.detach()
        update(job, opt, F.mse_loss(output, y))


@idiom(ranks=2, plain=False)
def batchnorm_moved_by_a_pass_after_the_update(job):
    model, opt = setup(job, net(nn.BatchNorm1d(8)))
    for x, y in loop(job):
        with torch.no_grad():
            target = model.eval()(x)
        update(job, opt, F.mse_loss(model.train()(x), y + target))
        with torch.no_grad():
            model(2 * x)


@idiom(ranks=2, plain=False)
def momentum_encoder_with_batchnorm_and_a_queue_per_rank(job):
    model, opt = setup(job, net(nn.BatchNorm1d(8)))
    keys = copy.deepcopy(model).requires_grad_(False)
    keys.register_buffer("queue", torch.zeros(20_000, 1))
    job.track(keys=keys)
    for x, _ in loop(job):
        follow(keys, model)
        keys.queue = torch.cat([keys(x), keys.queue])[:20_000]
        update(job, opt, (model(x) - keys.queue[:16].mean()).square().mean())


@idiom(ranks=2, note=r"drifted apart in `model\.center`.*All-reduce")
def center_updated_from_a_ranks_own_batch(job):
    model = net()
    model.register_buffer("center", torch.zeros(1))
    model, opt = setup(job, model)
    for x, y in loop(job):
        update(job, opt, F.mse_loss((output := model(x)) - model.center.clone(), y))
        model.center.lerp_(output.detach().mean(0), 0.1)


@idiom(ranks=2)
def spectral_norm(job):
    model = net()
    nn.utils.parametrizations.spectral_norm(model[0])
    model, opt = setup(job, model)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))


# Copies of the model


@idiom(ranks=2)
def average_kept_by_rank_zero_alone(job):
    model, opt = setup(job)
    job.track(average=(average := copy.deepcopy(model)))
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))
        if job.rank == 0:
            follow(average, model)


@idiom(ranks=2, note=r"drifted apart in `average\.0\.weight`")
def average_kept_by_rank_zero_and_evaluated_by_all(job):
    model, opt = setup(job)
    job.track(average=(average := copy.deepcopy(model)))
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))
        if job.rank == 0:
            follow(average, model)
        job.evaluate(lambda batch: {"mean": average(batch[0])}, DATA, batch_size=32)


@idiom(note=r"`average` \(Sequential\) changes from step to step and is not tracked")
def average_that_is_not_tracked(job):
    model, opt = setup(job)
    average = copy.deepcopy(model)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))
        follow(average, model)


@idiom()
def old_policy_copied_before_each_update(job):
    model, opt = setup(job)
    old = copy.deepcopy(model)
    for x, y in loop(job):
        old.load_state_dict(model.state_dict())
        update(job, opt, F.mse_loss(model(x), y + old(x).detach()))


@idiom()
def reptile_with_a_working_copy(job):
    model, opt = setup(job)
    fast = copy.deepcopy(model)
    for x, y in loop(job):
        fast.load_state_dict(model.state_dict())
        for parameter, gradient in zip(
            fast.parameters(), torch.autograd.grad(F.mse_loss(fast(x), y), [*fast.parameters()]), strict=True
        ):
            parameter.data -= 0.1 * gradient
        for parameter, adapted in zip(model.parameters(), fast.parameters(), strict=True):
            parameter.grad = parameter.data - adapted.data
        opt.step()


@idiom(note=r"`ema` \(dict\) changes from step to step")
def average_in_a_dict_of_tensors(job):
    model, opt = setup(job)
    ema = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))
        for name, tensor in model.state_dict().items():
            ema[name].lerp_(tensor, 0.1)


@idiom(note=r"`unlabelled` \(iterator over a DataLoader\) changes")
def second_loader_that_is_cycled(job):
    def cycle(loader):
        while True:
            yield from loader

    model, opt = setup(job)
    unlabelled = cycle(torch.utils.data.DataLoader(DATA, 3))
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y) + model(next(unlabelled)[0]).square().mean())


@idiom()
def rotary_cache_that_grows_with_its_length(job):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 1
            self.register_buffer("scale", torch.ones(1), persistent=False)

        def forward(self, x):
            if (length := [1, 9, 5][job.epoch]) > self.length:
                self.length, self.scale = length, torch.full((length,), 1 / length)
            return x * self.scale[0]

    model, opt = setup(job, net(Rotary()))
    for _ in job.epochs(3):
        for x, y in one_pass(job):
            update(job, opt, F.mse_loss(model(x), y))


@idiom()
def quantization_aware_training(job):
    from torch.ao.quantization import default_per_channel_weight_fake_quant

    model, opt = setup(job, nn.ModuleList([net(), default_per_channel_weight_fake_quant()]))
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model[0](x), y) + model[1](model[0][0].weight).square().mean())


@idiom()
def group_added_between_tracking_and_the_loop(job):
    model = job.wrap(net())
    opt = Adam(model[2].parameters(), 0.02)
    job.track(model=model, opt=opt)
    opt.add_param_group({"params": model[0].parameters()})
    gone = weakref.proxy(net())  # which the kit must not touch, as it looks through the variables
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))
    del gone


@idiom(ranks=2)
def stochastic_weight_averaging(job):
    model = job.wrap(net())
    opt, average = SGD(model.parameters(), 0.1), swa_utils.AveragedModel(model)
    sched = swa_utils.SWALR(opt, 0.01, anneal_epochs=2)
    job.track(model=model, opt=opt, average=average, sched=sched)
    for _ in job.epochs(3):
        for x, y in one_pass(job):
            update(job, opt, F.mse_loss(model(x), y))
        average.update_parameters(model)
        sched.step()


# Schedules


@idiom(ranks=2)
def warm_up_from_zero_of_transformers_kind(job):
    model = job.wrap(net())
    opt = Adam(model.parameters(), 0.02)
    parts = [lr_scheduler.LambdaLR(opt, lambda step: step / 4), lr_scheduler.CosineAnnealingLR(opt, 8)]
    job.track(model=model, opt=opt, sched=(sched := lr_scheduler.SequentialLR(opt, parts, [4])))
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))
        sched.step()


@idiom(ranks=2, note=r"drifted apart in `sched`.*a rank's own value")
def plateau_on_a_ranks_own_loss(job):
    model = job.wrap(net())
    opt = Adam(model.parameters(), 0.02)
    job.track(model=model, opt=opt, sched=(sched := lr_scheduler.ReduceLROnPlateau(opt, patience=100)))
    for x, y in loop(job):
        update(job, opt, loss := F.mse_loss(model(x), y))
        sched.step(loss.item())


@idiom(note="scheduler of Adam is not tracked")
def scheduler_that_is_not_tracked(job):
    model, opt = setup(job)
    sched = lr_scheduler.StepLR(opt, 2)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x), y))
        sched.step()


class Noam:
    def __init__(self, opt):
        self.opt, self.count = opt, 0

    def step(self):
        self.count += 1
        self.opt.param_groups[0]["lr"] = 0.05 * min(self.count**-0.5, self.count / 8)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@idiom(note=r"`noam` \(Noam\) changes from step to step and is not tracked")
def plain_scheduler_that_is_not_tracked(job):
    model, opt = setup(job)
    noam = Noam(opt)
    for x, y in loop(job):
        noam.step()
        update(job, opt, F.mse_loss(model(x), y))


@idiom(note=r"`scaler` \(GradScaler\) changes from step to step and is not tracked")
def loss_scaler_that_is_not_tracked(job):
    model, opt = setup(job)
    scaler = torch.amp.GradScaler("cpu")
    for x, y in loop(job):
        opt.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        scaler.step(opt)
        scaler.update()


# Counters, generators and memories

Transition = collections.namedtuple("Transition", "state reward")


@idiom()
def replay_buffer_of_namedtuples(job):
    model, opt = setup(job)
    memory, rng = collections.deque(maxlen=5), random.Random(0)
    job.track(replay={"memory": memory}, rng=rng)
    for x, y in loop(job):
        memory.append(Transition(x, y))
        drawn = rng.choice(memory)
        update(job, opt, F.mse_loss(model(drawn.state), drawn.reward))


@idiom()
def loss_history_in_a_numpy_array(job):
    model, opt = setup(job)
    job.track(sampler=(state := {"losses": np.ones((50, 2), np.float32)}))
    for x, y in loop(job):
        update(job, opt, loss := F.mse_loss(model(x), y) / float(state["losses"].mean()))
        state["losses"][job.step] = loss.item()


@idiom(note=r"`mixer` \(random generator\) changes from step to step and is not tracked")
def mixup_with_a_generator_of_its_own(job):
    model, opt = setup(job)
    mixer = np.random.default_rng(0)
    for x, y in loop(job):
        update(job, opt, F.mse_loss(model(x.lerp(x.flip(0), mixer.beta(1, 1))), y))


@idiom()
def generators_that_are_seeded_for_each_step(job):
    model, opt = setup(job)
    noise, picker, fixed = torch.Generator(), random.Random(), torch.Generator()
    for x, y in loop(job):
        noise.manual_seed(job.step), picker.seed(job.step), fixed.manual_seed(0)
        x = x + torch.randn(4, generator=noise) + torch.randn(4, generator=fixed) + picker.random()
        update(job, opt, F.mse_loss(model(x), y))


@idiom(note="Step 9 was trained again on the same batch, and the model differed: `loss`", when="resume")
def kl_weight_from_a_local_counter(job):
    model, opt = setup(job)
    for count, (x, y) in enumerate(loop(job)):
        update(job, opt, F.mse_loss(model(x), y) + count / 10 * model(x).square().mean())


@idiom(note="Step 9 was trained again.*the model differed", when="resume")
def hidden_state_carried_in_a_local(job):
    model, opt = setup(job)
    hidden = torch.zeros(8, 1)
    for x, y in loop(job):
        hidden = model(x) + hidden.detach()
        update(job, opt, F.mse_loss(hidden, y))


@idiom(ranks=2)
def clocks_and_meters_are_logged(job):
    model, opt = setup(job)
    began, history = time.time(), []
    for x, y in loop(job):
        update(job, opt, loss := F.mse_loss(model(x), y))
        history.append(loss.item())
        job.log({"perf/tokens": len(x) / (time.time() - began), "perf/loss_so_far": sum(history)})


@idiom()
def batches_cut_from_one_long_text(job):
    model, opt = setup(job)
    text, starts = DATA.tensors[0].flatten(), np.random.default_rng(0)
    job.track(starts=starts)
    for step in job.steps(12):
        opt.param_groups[0]["lr"] = 0.01 * (1 + math.cos(step / 4))
        windows = torch.stack([text[start : start + 5] for start in starts.integers(100, size=8)])
        update(job, opt, F.mse_loss(model(windows[:, :4]), windows[:, 4:]))


@pytest.mark.parametrize("idiom", IDIOMS, ids=name_of)
def test_idiom(idiom):
    cfg = {"run": {"devices": "cpu", "threads": 1, "checkpoint": {"every": 2, "keep": None}}}
    run = ek.launch(cfg, idiom.function, nproc=idiom.ranks, overrides=idiom.options.get("overrides", ()))
    run.wait()
    if idiom.note:
        if idiom.when == "resume":
            assert not run.notes
            train_again_from(run, 8)
        assert any(re.search(idiom.note, note) for note in run.notes), run.notes
        return
    state, logged = run.last.load(), curves(run)
    assert not run.notes and run.step == 12
    if idiom.options.get("plain", True):  # BatchNorm on two ranks has no equal in one process
        idiom.function(plain := PlainJob())
        for name, model in plain.tracked.items():
            if isinstance(model, nn.Module):
                torch.testing.assert_close(state[name], dict(model.state_dict()), atol=1e-4, rtol=1e-4)
    for step in (8, 6):
        train_again_from(run, step)
        assert not run.notes
        assert_same(run.last.load(), state)
        assert curves(run).equals(logged)
