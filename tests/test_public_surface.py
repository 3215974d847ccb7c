"""docs/reference.md is the list of what is public: nothing more, nothing less, spelled alike.

What is on it stays for good. So give anything new an underscore, unless users need it.
"""

import dataclasses
import inspect
import re
from collections.abc import Mapping

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.cli.main import COMMANDS
from support.pages import PAGES, rows_in, spans_in
from support.pool import Ranks

REFERENCE = PAGES["reference.md"]
ENTRY = re.compile(r"([a-z_.]+\.\w+)(?:\((.*)\))?")


def documented():
    """Name -> its parameters, or None if it is not called.

    An entry opens a paragraph, or is in a table's first column. Its `...` stands for the rows of
    the table that follows.
    """
    entries = {}
    for node in REFERENCE.tree.children:
        spans = [span for row in rows_in(node) for span in row[0]]
        if node.type == "paragraph" and node.children[0].content.startswith("`"):
            spans = spans_in(node)[:1]
        for name, parameters in (match.groups() for match in map(ENTRY.fullmatch, spans) if match):
            assert name not in entries, f"{name} is listed twice"
            if parameters and "..." in parameters:
                rows = rows_in(node.next_sibling)
                options = (
                    f"{n}={default[0]}" for names, default, _ in rows if default for n in names
                )
                parameters = parameters.replace("...", ", ".join(options))
            entries[name] = None if parameters is None else parameters_in(parameters)
    return entries


def parameters_in(text):
    """As Python would print them."""
    return str(inspect.signature(eval(f"lambda {text}: None")))


def parameters_of(value):
    if not (inspect.isroutine(value) or inspect.isclass(value)) or value is hs.HpcshardError:
        return None
    bare = inspect.signature(value).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in bare]))


def members(prefix, value, base=object):
    names = (name for name in dir(value) if not name.startswith("_") and not hasattr(base, name))
    return {f"{prefix}.{name}": parameters_of(getattr(value, name)) for name in names}


def real_surface(folder):
    """Every public object is built and used first, since some attributes come late."""
    import torch

    contexts = []

    class Layer:
        def forward(self, x, context):
            contexts.append(context)
            return x, None

        def backward(self, saved, dy):
            return dy, {}

    def build(rng):
        layer = Layer()
        layer.params = {"w": np.ones(2)}
        return layer

    mesh = hs.Mesh()
    opt = hs.ShardedOptimizer({"w": np.ones(2)}, hs.SGD(), mesh)
    sampler = hs.Sampler(4, mesh, batch=2, microbatch=2)
    with hs.Run(folder, opt, progress=False) as run:
        for _ in run.steps(1):
            result = opt.step()
    pipe = hs.Pipeline([build], lambda y, *_: (1.0, y), mesh, rule=hs.SGD())
    pipe.step(sampler.at(0), lambda mb: (np.ones(2), None))
    model = torch.nn.Linear(1, 1)
    serial = torch.optim.SGD(model.parameters())
    sharded = hs.torch.shard(model, torch.optim.SGD(model.parameters()), mesh)

    for mapping in (opt.params, hs.read_weights(folder)):
        assert not members("", mapping, Mapping)
    for kind in (hs.Adam, hs.AdamW, hs.SGD, hs.LossScale):
        assert members("", kind()).keys() == {f".{f.name}" for f in dataclasses.fields(kind)}
    assert members("", hs.Muon()).keys() == {f".{f.name}" for f in dataclasses.fields(hs.Muon)} | {
        ".update"
    }
    assert not members("", hs.HpcshardError(), Exception)
    return {
        **{f"hs.{name}": parameters_of(getattr(hs, name)) for name in hs.__all__},
        **{f"hs.torch.{n}": parameters_of(getattr(hs.torch, n)) for n in hs.torch.__all__},
        "hpcshard.torch.transformers": None,
        "hpcshard.torch.lightning": None,
        "rule.update": parameters_of(hs.Muon().update),
        **members("mesh", mesh),
        **members("opt", opt),
        **members("result", result),
        **members("sampler", sampler),
        **members("mb", sampler.at(0)[0]),
        **members("run", run),
        **members("report", hs.load_weights(folder, opt)),
        **members("pipe", pipe),
        **members("context", contexts[0]),
        **members("torch_opt", sharded, serial),
        "torch_opt.step": parameters_of(sharded.step),
        **members("loader", hs.torch.Loader(range(4), sampler)),
    }


@pytest.fixture(scope="module")
def job():
    job = Ranks(torch=True)
    yield job
    job.finish()


def test_the_reference_lists_every_name_with_its_signature(job, tmp_path):
    assert documented() == job(1, real_surface, tmp_path)[0]


def test_the_reference_has_the_frameworks_signatures(job):
    def signatures():
        from hpcshard.torch import lightning, transformers

        return {
            name: parameters_of(getattr(module, name))
            for module in (lightning, transformers)
            for name in module.__all__
        }

    listed = (re.fullmatch(r"(Trainer|Strategy)\((.*)\)", span) for span in REFERENCE.spans)
    assert {m[1]: parameters_in(m[2]) for m in listed if m} == job(1, signatures)[0]


def test_the_reference_lists_every_command():
    spans = (span for row in rows_in(REFERENCE.tree) for span in row[0])
    assert {span.split()[1] for span in spans if span.startswith("hpcshard ")} == set(COMMANDS)
