"""Epoch loops and schedules: a resume follows the whole run, or the script's new settings."""

import contextlib
import multiprocessing

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import hpcshard as hs
from support import torch_models as tm
from support.checkpoints import warnings

QUIET = {"progress": False, "async_save": False}


class CrashError(Exception):
    pass


def small(lr=0.1, **options):
    model = torch.nn.Linear(1, 1)
    return model, hs.torch.shard(model, torch.optim.Adam(model.parameters(), lr, **options))


def take_step(model, opt, crash=None):
    if opt.steps_taken == crash:
        raise CrashError
    if opt.mesh.rank == 0:
        model(torch.ones(1)).sum().backward()
    return opt.step().lr


def halve(opt):
    opt.param_groups[0]["lr"] *= 0.5


def rates_of(folder, style, by_hand, epochs, crash=None):
    """Of the steps that this launch takes. Each epoch has three, and halves the rate."""
    model, opt = small()
    scheduler = None if by_hand else schedulers.StepLR(opt, 1, 0.5)
    decay = scheduler.step if scheduler else lambda: halve(opt)
    sampler, rates = hs.Sampler(5, opt.mesh, batch=2, microbatch=2, drop_last=False), {}
    run = hs.Run(folder, opt, sampler=sampler, save_every=1, **QUIET)
    with contextlib.suppress(CrashError), run:
        first = opt.steps_taken // 3 if style == "start_epoch" else 0
        by_hand = ((epoch, run.steps(3 * epoch + 3)) for epoch in range(first, epochs))
        for epoch, steps in run.epochs(epochs) if style.startswith("epochs") else by_hand:
            if style == "epochs, decay first" and epoch:
                decay()
            for step in steps:
                assert step // 3 == epoch
                rates[step] = take_step(model, opt, crash)
            if style != "epochs, decay first":
                decay()
    return rates


@pytest.mark.parametrize("style", ["epochs", "epochs, decay first", "steps", "start_epoch"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_an_epochs_decay_comes_once_wherever_the_run_stops(ranks, tmp_path, style, by_hand):
    def check():
        rates = {}
        # Extended, run again when finished, and stopped within an epoch and between two.
        for epochs, crash in [(1, None), (1, None), (4, 4), (4, 6), (4, 8), (4, None)]:
            if style == "start_epoch" and crash == 6:
                continue  # The next test has that case.
            rates |= rates_of(tmp_path, style, by_hand, epochs, crash)
        assert rates == {step: 0.1 * 0.5 ** (step // 3) for step in range(12)}

    ranks(2, check)


def test_skipping_the_loop_whose_decay_is_not_saved_yet_is_warned_of(ranks, tmp_path):
    def said(epochs, crash):
        with warnings() as messages:
            rates_of(tmp_path, "start_epoch", False, epochs, crash)
        return "the script now skips that loop" in " ".join(messages)

    launches = [(1, None), (4, 4), (4, 6), (4, 7), (4, None)]
    assert [ranks(1, said, *one)[0] for one in launches] == [False, False, False, True, False]


@pytest.mark.parametrize("is_ahead", [False, True])
def test_values_that_the_script_assigns_between_loops_hold(ranks, tmp_path, is_ahead):
    def rates(by_epoch, crash):
        (model, opt), found = small(by_epoch[0]), []
        with contextlib.suppress(CrashError), hs.Run(tmp_path, opt, save_every=1, **QUIET) as run:
            for epoch, rate in enumerate(by_epoch):
                if epoch or is_ahead:
                    opt.param_groups[0]["lr"] = rate
                model.bias.requires_grad_(epoch > 0)
                for _ in run.steps(3 * epoch + 3):
                    found.append((take_step(model, opt, crash), model.bias.requires_grad))
        return found

    def check():
        found = [one for crash in (2, 3, 4, 4, 7) for one in rates([0.1, 0.5, 0.2], crash)]
        assert found == [(0.1, False)] * 3 + [(0.5, True)] * 3 + [(0.2, True)]
        assert rates([0.1, 0.5, 0.3], 8) == rates([0.1, 0.5, 0.3], None) == [(0.3, True)]

    ranks(1, check)


def test_bad_epoch_loops(ranks, tmp_path):
    def check():
        model, opt = small()
        for number, (sizes, message) in enumerate(
            [
                (None, "Pass sampler= to Run"),
                ((None, 2), "a stream has no epochs"),
                ((1, 2), "spans several epochs"),
                ((6, 2), "epoch 0 was left at step 1, but ends at 3"),
            ]
        ):
            sampler = sizes and hs.Sampler(sizes[0], opt.mesh, batch=sizes[1], microbatch=2)
            with tm.refused(message), hs.Run(tmp_path / str(number), opt, sampler=sampler) as run:
                for _, steps in run.epochs(2):
                    next(steps)
                    take_step(model, opt)

    ranks(1, check)


def sequence(opt, total):
    parts = [schedulers.LinearLR(opt, 0.1, 1, 2), schedulers.CosineAnnealingLR(opt, total - 2)]
    return schedulers.SequentialLR(opt, parts, [2])


EXTENDED = {
    "cosine": schedulers.CosineAnnealingLR,
    "sequence": sequence,
    "one cycle": lambda opt, total: schedulers.OneCycleLR(opt, 1 / total, total + 1),
    "function": lambda opt, total: schedulers.LambdaLR(opt, lambda step: 1 - step / total),
    "milestones": lambda opt, total: schedulers.MultiStepLR(opt, [total // 2]),
    "chain": lambda opt, total: schedulers.ChainedScheduler(
        [schedulers.ExponentialLR(opt, 0.9), schedulers.PolynomialLR(opt, total)]
    ),
}


def scheduled(folder, make, steps, lr=0.1, is_late=False):
    model, opt = small(lr)
    scheduler, rates = None if is_late else make(opt), []
    with warnings() as said, hs.Run(folder, opt, **QUIET) as run:
        scheduler = scheduler or make(opt)
        for _ in run.steps(steps):
            rates.append(take_step(model, opt))
            scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))
    return rates, " ".join(said)


@pytest.mark.parametrize("kind", EXTENDED)
@pytest.mark.parametrize(("lr", "is_late"), [(0.1, False), (0.1, True), (0.3, False)])
def test_an_extended_run_follows_the_scripts_new_schedule(ranks, tmp_path, kind, lr, is_late):
    def check():
        serial, expected = torch.optim.Adam([torch.ones(1, requires_grad=True)], lr), []
        scheduler = EXTENDED[kind](serial, 12)
        for _ in range(12):
            expected.append(serial.param_groups[0]["lr"])
            serial.step(), scheduler.step()

        scheduled(tmp_path, lambda opt: EXTENDED[kind](opt, 5), 5, is_late=is_late)
        rates, said = scheduled(tmp_path, lambda opt: EXTENDED[kind](opt, 12), 8, lr, is_late)
        assert said.count("the script has changed") == 1 and "ignored" not in said
        more, said = scheduled(tmp_path, lambda opt: EXTENDED[kind](opt, 12), 12, lr, is_late)
        assert rates + more == expected[5:] and not said

    ranks(1, check)


def test_a_plateau_keeps_its_rate_and_takes_new_settings(ranks, tmp_path):
    def check():
        def plateau(factor):
            return lambda opt: schedulers.ReduceLROnPlateau(opt, factor=factor, patience=0)

        assert scheduled(tmp_path, plateau(0.5), 3, 1.0)[0] == [1, 1, 0.5]
        rates, said = scheduled(tmp_path, plateau(0.25), 5, 1.0)
        assert rates == [0.25, 0.0625] and "changed the factor of ReduceLROnPlateau" in said

    ranks(1, check)


def test_a_setting_that_the_run_changed_is_not_the_scripts(ranks, tmp_path):
    def train(steps):
        model, opt = small(1.0)
        scheduler, rates = schedulers.ExponentialLR(opt, 0.5), []
        with warnings() as said, hs.Run(tmp_path, opt, **QUIET) as run:
            for step in run.steps(steps):
                rates.append(take_step(model, opt))
                scheduler.gamma = 0.25 if step == 1 else scheduler.gamma
                scheduler.step()
        return rates, said

    assert [ranks(1, train, steps)[0] for steps in (2, 4)] == [([1, 0.5], []), ([2**-3, 2**-5], [])]


def in_a_tensor(opt, lr, step):
    lr.mul_(0.9)


def from_a_tensor(opt, lr, step):
    opt.param_groups[0]["lr"] = lr * 0.9**step


def in_a_list(opt, betas, step):
    betas[0] *= 0.9


def as_float32(opt, lr, step):
    group = opt.param_groups[0]
    group["lr"] = np.float32(group["lr"]) if step == 0 else group["lr"] * 0.9


@pytest.mark.parametrize("change", [in_a_tensor, from_a_tensor, in_a_list, as_float32])
def test_hyperparameters_resume_in_the_form_that_the_script_holds(ranks, tmp_path, change):
    def train(folder, steps):
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1).double()
        opt = torch.optim.Adam(model.parameters(), torch.tensor(0.1))
        own = opt.param_groups[0]["lr"]
        if change is in_a_list:
            own = opt.param_groups[0]["betas"] = [0.9, 0.99]
        hs.torch.shard(model, opt)
        with hs.Run(folder, opt, **QUIET) as run:
            for step in run.steps(steps):
                model(torch.ones(1).double()).square().sum().backward()
                opt.step()
                change(opt, own, step)
        return opt.digest()

    def check():
        train(tmp_path / "resumed", 3)
        assert train(tmp_path / "resumed", 7) == train(tmp_path / "whole", 7)

    ranks(1, check)


class Resize:
    size = 0


class Changing:
    phase = 0

    def __init__(self):
        self.epoch, self.transforms, self.table = 0, [Resize()], torch.zeros(1)
        self.shared, self.order = multiprocessing.Value("i"), np.zeros(64)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        numbers = self.epoch, self.transforms[0].size, self.table[0], self.order[1:].sum()
        return int(sum(numbers) + self.shared.value + self.phase)


def test_workers_see_a_data_set_as_the_script_has_changed_it(ranks):
    def check():
        data, sampler = Changing(), hs.Sampler(6, hs.Mesh(), batch=1, microbatch=1)
        loader, seen = hs.torch.Loader(data, sampler, num_workers=1), []
        for step, change in enumerate(
            [
                lambda: None,
                lambda: setattr(data, "epoch", 1),
                lambda: setattr(data.transforms[0], "size", 1),
                lambda: data.table.add_(1),
                lambda: data.order[:2].fill(1),
                lambda: setattr(data.shared, "value", 1),
                lambda: setattr(Changing, "phase", 1),  # As with a DataLoader, from a new epoch on.
            ]
        ):
            change()
            seen += [batch.item() for batch in loader.at(step)]
        assert seen == list(range(7))

    ranks(1, check)
