"""Random scripts, each as serial PyTorch, on one rank, and resumed on other ranks."""

import contextlib
import itertools
import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import IterableDataset, default_collate

import hpcshard as hs
from support import torch_models as tm

N, EPOCHS, STREAM_EPOCH, PADDING = 17, 3, 3, -100
CHOICES = {
    "front": ["shard", "shard", "shard", "pipeline"],
    "norm": [None, 0.1, "cumulative"],
    "dropout": [0.0, 0.3],
    "samples": ["plain", "weights", "lengths", "stream", "streams"],
    "drop_last": [None, False, True],
    "batch": [6, {0: 4, 3: 7}],
    "workers": [0, 0, 1],
    "by_tokens": [False, True],
    "optimizer": ["adamw", "sgd", "rmsprop", "two"],
    "schedule": ["each step", "each epoch", "plateau", "in a tensor"],
    "loop": ["epochs", "steps"],
    "clip_norm": [None, 0.5],
    "presum": [None, 2],
    "overlap": [False, True],
    **{name: [False, True] for name in ("ema", "student", "unfreeze", "reset", "hook", "grow")},
}
SEEDS = range(12)


@dataclass
class Script:
    __annotations__ = dict.fromkeys(CHOICES)

    @classmethod
    def drawn(cls, seed):
        """Each choice comes about equally often among the seeds."""

        def choice(name, values):
            deck = list(itertools.islice(itertools.cycle(values), len(SEEDS)))
            random.Random(f"{name} {seed // len(SEEDS)}").shuffle(deck)
            return deck[seed % len(SEEDS)]

        script = cls(**{name: choice(name, values) for name, values in CHOICES.items()})
        if script.front == "pipeline":  # It has rules, no torch optimizer, and loads by index.
            script.optimizer, script.schedule, script.dropout = "adamw", None, 0.0
            script.samples = "plain" if script.is_stream else script.samples
            script.ema = script.student = script.reset = False
        if script.is_stream:
            script.drop_last, script.loop = None, "steps"
        return script

    @property
    def is_stream(self):
        return self.samples.startswith("stream")


class Samples:
    """Three tokens each, some of them padding. They shift with the epoch."""

    epoch = 0

    def __len__(self):
        return N

    def __getitem__(self, index):
        rng = tm.generator(index)
        x, labels = torch.randn(4, 3, generator=rng), torch.randint(4, (3,), generator=rng)
        labels[1 + index % 3 :] = PADDING
        return x.double() + 0.1 * self.epoch, labels


class Stream(IterableDataset):
    def __init__(self, indices=range(N)):
        self.indices = indices

    def shard(self, num_shards, index):
        return Stream(self.indices[index::num_shards])

    def __iter__(self):
        return map(Samples().__getitem__, self.indices)


class Offset(nn.Module):
    """Its buffer starts as None, and the script makes it grow."""

    def __init__(self):
        super().__init__()
        self.register_buffer("history", None)

    def forward(self, x):
        return x if self.history is None else x + self.history.sum()


def builders(script):
    momentum = None if script.norm == "cumulative" else script.norm
    return [
        lambda: nn.Conv1d(4, 5, 1, bias=False).double(),
        lambda: nn.BatchNorm1d(5, momentum=momentum).double() if script.norm else nn.Identity(),
        lambda: nn.Sequential(nn.Tanh(), nn.Dropout(script.dropout)),
        Offset,
        lambda: nn.Conv1d(5, 4, 1).double(),
    ]


def seeded_builders(script):
    def seeded(number, build):
        torch.manual_seed(number)
        return build()

    return [lambda n=n, build=build: seeded(n, build) for n, build in enumerate(builders(script))]


class Training:
    """All of a script that is the same with and without hpcshard."""

    def __init__(self, script, mesh):
        self.script, self.data = script, Samples()
        per_sample = {script.samples: [1 + index % 5 for index in range(N)]}
        self.sampler = hs.Sampler(
            None if script.is_stream else N,
            mesh,
            batch=script.batch,
            microbatch=2,
            drop_last=script.drop_last,
            **per_sample if script.samples in ("weights", "lengths") else {},
        )
        self.model = model = nn.Sequential(*(build() for build in seeded_builders(script)))
        self.modules = dict(enumerate(model))
        self.student = nn.Conv1d(4, 4, 1).double()
        self.student_opt = torch.optim.Adam(self.student.parameters(), 0.05)
        self.ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=False)
        self.lr = lr = torch.tensor(0.05).double() if script.schedule == "in a tensor" else 0.05
        first, *others = every = list(model.parameters())
        self.optimizers = {
            "adamw": lambda: [torch.optim.AdamW(every, lr)],
            "sgd": lambda: [torch.optim.SGD(every, lr, 0.9)],
            "rmsprop": lambda: [torch.optim.RMSprop(every, lr, eps=1e-3)],
            "two": lambda: [torch.optim.Adamax([first], lr), torch.optim.SGD(others, 0.1, 0.5)],
        }[script.optimizer]()
        self.scheduler = {
            "each step": lambda opt: schedulers.CosineAnnealingLR(opt, 20),
            "each epoch": lambda opt: schedulers.StepLR(opt, 1, 0.5),
            "plateau": lambda opt: schedulers.ReduceLROnPlateau(opt, patience=0, threshold=0.5),
        }.get(script.schedule, lambda _: None)(self.optimizers[0])

    def steps_in(self, epochs):
        return STREAM_EPOCH * epochs if self.script.is_stream else self.sampler.steps_in(epochs)

    def loss(self, logits, labels):
        weight = (labels != PADDING).sum() if self.script.by_tokens else len(labels)
        return cross_entropy(logits, labels), int(weight)

    def edit(self, step):
        """Before a step, or with None before the run. A stage edits the modules that it has."""
        script, first, offset = self.script, self.modules.get(0), self.modules.get(3)
        if first and script.unfreeze and step in (None, 2):
            first.requires_grad_(step == 2)
        if 4 in self.modules and script.hook and step is None:
            self.modules[4].bias.register_hook(lambda gradient: gradient * torch.arange(4))
        if offset and script.grow and step in (1, 5):
            offset.history = torch.full((step,), 0.01, dtype=torch.float64)
        for optimizer in self.optimizers if script.reset and step == 4 else ():
            optimizer.state.clear()

    def after_step(self):
        if self.script.schedule == "each step":
            self.scheduler.step()
        if self.script.ema:
            self.ema.module[3].history = self.model[3].history
            self.ema.update_parameters(self.model)
            self.ema.module[3].history = None

    def after_epoch(self, score):
        if self.script.schedule == "in a tensor":
            self.lr.mul_(0.5)
        elif self.script.schedule in ("each epoch", "plateau"):
            self.scheduler.step(*[score] * (self.script.schedule == "plateau"))

    def results(self, score):
        parts = {str(number): module for number, module in self.modules.items()}
        parts |= {"ema": self.ema} if self.script.ema else {}
        parts |= {"student": self.student} if self.script.student else {}
        state = nn.ModuleDict(parts).state_dict()
        return {name: value.clone() for name, value in state.items()} | {"score": score}


def serial(script):
    """Only the samples' order and the dropout's seeds are hpcshard's."""
    t = Training(script, hs.Mesh())
    count = 2 if script.samples == "streams" else 1
    streams = [itertools.cycle(Stream().shard(count, index)) for index in range(count)]
    t.edit(None)
    for epoch in range(EPOCHS):
        t.data.epoch = epoch
        for step in range(t.steps_in(epoch), t.steps_in(epoch + 1)):
            t.edit(step)
            terms, imitation = [], []
            for mb in t.sampler.at(step):
                source = streams[mb.number % count] if script.is_stream else None
                x, y = default_collate([next(source) if source else t.data[i] for i in mb.indices])
                with hs.torch.seeded(mb):
                    terms.append(t.loss(logits := t.model(x), y))
                imitation.append((t.student(x) - logits.detach()).square().mean())
            (sum(loss * weight for loss, weight in terms) / sum(w for _, w in terms)).backward()
            torch.stack(imitation).mean().backward()
            if script.clip_norm:
                nn.utils.clip_grad_norm_(t.model.parameters(), script.clip_norm)
            for optimizer in (*t.optimizers, t.student_opt):
                optimizer.step()
                optimizer.zero_grad()
            t.after_step()
        x, y = default_collate([Samples()[index] for index in range(N)])
        score = cross_entropy(t.model.eval()(x), y).item()
        t.model.train()
        t.after_epoch(score)
    return t.results(score)


class CrashError(Exception):
    pass


def by_tokens(logits, labels):
    return cross_entropy(logits, labels), (labels != PADDING).sum()


class Sharded(Training):
    def __init__(self, script):
        super().__init__(script, mesh := hs.Mesh(presum=script.presum))
        given = self.optimizers if len(self.optimizers) > 1 else self.optimizers[0]
        options = {"clip_norm": script.clip_norm, "overlap": script.overlap}
        self.opt = hs.torch.shard(self.model, given, mesh, **options)
        data, streams = Stream() if script.is_stream else self.data, script.samples == "streams"
        options = {"streams": 1 + streams, "num_workers": script.workers}
        self.loader = hs.torch.Loader(data, self.sampler, **options)
        self.tracked = {"loader": self.loader, "ema": self.ema}
        if script.student:
            self.tracked["student"] = hs.torch.shard(self.student, self.student_opt, mesh)

    def step(self, step):
        for x, y in self.loader.at(step):
            loss, weight = self.loss(logits := self.model(x), y)
            self.opt.backward(loss, weight=weight)
            if self.script.student:
                self.student_opt.backward((self.student(x) - logits.detach()).square().mean())
        self.opt.step()
        if self.script.student:
            self.student_opt.step()

    def score(self):
        def metric(batch):
            return by_tokens(self.model(batch[0]), batch[1])

        return hs.torch.evaluate(self.model, Samples(), metric, self.opt.mesh, microbatch=4)


class Pipelined(Training):
    def __init__(self, script):
        stages = 2 if hs.Mesh().size % 2 == 0 else 1
        super().__init__(script, mesh := hs.Mesh(pipeline=stages, presum=script.presum))
        self.modules, self.mesh, self.tracked = {}, mesh, {"ema": self.ema}

        def kept(number, build):
            return self.modules.setdefault(number, build())

        layers = [hs.torch.layer(kept, *pair) for pair in enumerate(seeded_builders(script))]
        options = {
            "clip_norm": script.clip_norm,
            "overlap": script.overlap,
            "recompute": stages > 1,
        }
        self.opt = hs.Pipeline(
            layers, hs.torch.loss(self.loss), mesh, rule=hs.AdamW(0.05), **options
        )

    def step(self, step):
        self.opt.step(self.sampler.at(step), lambda mb: self.load(self.data, mb))

    def score(self):
        every = hs.Sampler(N, self.mesh, batch=N, microbatch=4).at(0)

        def metric(logits, labels):
            loss, tokens = by_tokens(torch.as_tensor(logits), torch.as_tensor(labels))
            return loss.item(), tokens.item()

        return self.opt.evaluate(every, lambda mb: self.load(Samples(), mb), metric)

    def load(self, data, microbatch):
        return tuple(default_collate([data[index] for index in microbatch.indices]))


def launch(script, folder, epochs=EPOCHS, crash=None):
    t = (Pipelined if script.front == "pipeline" else Sharded)(script)
    t.edit(None)
    run = hs.Run(folder, t.opt, sampler=t.sampler, save_every=2, async_save=False, progress=False)
    with contextlib.suppress(CrashError), run:
        run.track(**t.tracked)
        loops = ((epoch, run.steps(t.steps_in(epoch + 1))) for epoch in range(epochs))
        for epoch, steps in run.epochs(epochs) if script.loop == "epochs" else loops:
            t.data.epoch = epoch
            for step in steps:
                t.edit(step)
                t.step(step)
                t.after_step()
                if step == crash:
                    raise CrashError
            run.extra["score"] = torch.tensor(t.score(), dtype=torch.float64)
            t.after_epoch(run.extra["score"].item())
    return t.results(run.extra["score"].item()) if crash is None else None


def joined(results):
    """Of all stages. Replicas must agree."""
    whole = {name: value for result in results for name, value in result.items()}
    for result in results:
        torch.testing.assert_close(result, {name: whole[name] for name in result}, rtol=0, atol=0)
    return whole


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_script(ranks, tmp_path, seed):
    script, chance = Script.drawn(seed), random.Random(seed)
    print(script)
    (expected,), alone = (
        ranks(1, serial, script),
        joined(ranks(1, launch, script, tmp_path / "one")),
    )
    torch.testing.assert_close(alone, expected, rtol=0, atol=1e-9)

    first, second, last = chance.sample([1, 2, 3, 4], 3)
    ranks(first, launch, script, tmp_path / "resized", *chance.choice([(1, None), (EPOCHS, 2)]))
    ranks(second, launch, script, tmp_path / "resized", EPOCHS, chance.choice([4, 5]))
    resumed = joined(ranks(last, launch, script, tmp_path / "resized"))
    torch.testing.assert_close(resumed, alone, rtol=0, atol=0)


def test_the_scripts_have_every_choice():
    scripts = [Script.drawn(seed) for seed in SEEDS]
    for name, values in CHOICES.items():
        assert all(value in [getattr(script, name) for script in scripts] for value in values), name
