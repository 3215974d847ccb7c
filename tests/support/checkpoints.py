"""What the checkpoint tests share: whole states to compare, and ways to damage files."""

import contextlib
import functools
import json
import logging
from unittest import mock

import numpy as np

import hpcshard as hs
from hpcshard.checkpoint.index import INDEX_NAME, sealed
from hpcshard.checkpoint.run_folder import RunFolder
from hpcshard.sharding.layout import owned_segments
from hpcshard.sharding.state import Stateful
from support import problem

TIES = {"head": "embed"}


def saved(path, dtype="mixed", steps=2, extra=None, **options):
    """Train and save. Returns the digest."""
    mesh, opt = problem.build(dtype, **options)
    problem.train(opt, mesh, steps)
    hs.save(path, opt, extra)
    return opt.digest()


def sharing_at_most(limit, ranks):
    """`ranks` that put at most `limit` bytes into a shared file. With 0, each writes its own."""

    def run(count, function, *arguments, **options):
        @functools.wraps(function)
        def limited(*arguments):
            with mock.patch("hpcshard.checkpoint.plan._MOST_SHARED_BYTES", limit):
                return function(*arguments)

        return ranks(count, limited, *arguments, **options)

    return run


def everything_of(opt):
    """All that this rank's training depends on, in a form that compares by bits."""
    engine = opt._engine
    slices = [
        engine.read(bucket, slot)[segment.offset :][: segment.length].tobytes()
        for bucket in engine.layout.stored_buckets
        for slot in engine.slots(bucket)
        for segment in owned_segments(bucket, engine.slice_index)
    ]
    return (
        opt.digest(),
        slices,
        vars(engine.counters) | {"updates": engine.counters.updates.tolist()},
    )


def attach(registry, values):
    """Register the items of a dict as buffers or attachments, the way an adapter does."""
    for name in values:
        registry[name] = Stateful(
            lambda name=name: values[name], lambda value, name=name: values.update({name: value})
        )
    return values


def run_folder(path, opt, **options):
    defaults = {"keep": 3, "keep_every": None, "asynchronous": True, "sampler": None}
    return RunFolder(path, opt._engine, **defaults | options)


@contextlib.contextmanager
def warnings():
    """Yields the list of what hpcshard logs on this rank."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("hpcshard").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("hpcshard").removeHandler(handler)


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except hs.HpcshardError as error:
        return str(error)
    raise AssertionError("no error was raised")


def tree_of(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def index_of(checkpoint):
    return json.loads((checkpoint / INDEX_NAME).read_text())


def forge_index(checkpoint, change):
    """Apply `change` to the index, and give the result a right checksum."""
    index = index_of(checkpoint)
    change(index)
    del index["format"], index["xxh3"]
    (checkpoint / INDEX_NAME).write_bytes(sealed(json.dumps(index)[1:].encode()))


def flip_bit(path, at, bit=0):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ (1 << bit)]))


def flip_data(checkpoint, number=0, slot="exp_avg_sq"):
    """Damage the first element of one file's float32 data. Returns the file."""
    index = index_of(checkpoint)
    path = checkpoint / f"stage0-{number:05d}{index['suffix']}.h5"
    store = index["parts"]["stage0"]["stores"]["float32-adam"]
    bucket = index["parameters"]["layer.w"]["pieces"][0]["bucket"]
    flip_bit(path, store["slots"][slot]["at"] + 4 * sum(store["widths"][:bucket]))
    return path


def same_bits(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    return all(getattr(found, fact) == getattr(expected, fact) for fact in ("dtype", "shape")) and (
        found.tobytes() == expected.tobytes()
    )
