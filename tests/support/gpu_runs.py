"""The test problem on the CPU and on the GPU, with the ways in which gradients can arrive."""

import random

from support import gpu, problem

TIES = {"head": "embed", "again": "embed"}


def some_absent(params, step, number):
    chance = random.Random(step * 100 + number)
    grads = problem.gradients(params, step, number)
    return {name: grads[name] for name in grads if chance.random() < 0.7}


def as_mapping(params, step, number):
    return gpu.gradients(params, step, number, some_absent)


def on_cpu(dtype="mixed", make=some_absent, **options):
    mesh, opt = problem.build(dtype, ties=TIES, **options)
    return problem.train(opt, mesh, 3, make), opt.digest()


def on_gpu(path, options, gradients=as_mapping, dtype="mixed"):
    options = {"comm_buffer_mb": 0.02, **options}
    mesh = {"device": "cuda", **options.pop("mesh", {})}
    with gpu.using(path):
        mesh, opt = problem.build(dtype, mesh=mesh, ties=TIES, **options)
        return problem.train(opt, mesh, 3, gradients), opt.digest()


def overwritten(params, step, number):
    for name, gradient in as_mapping(params, step, number).items():
        yield name, gradient
        gradient.view(f"i{gradient.itemsize}")[...] = -1  # NaN.


def shuffled_and_strided(params, step, number):
    items = list(as_mapping(params, step, number).items())
    random.Random(number).shuffle(items)
    while items:
        name, gradient = items.pop()
        yield name, gradient.view(f"u{gradient.itemsize}").T.copy().T.view(gradient.dtype)


def from_late_side_streams(params, step, number):
    """Each gradient is made on a stream of its own, and freed there at once."""
    import cupy

    host = some_absent({name: gpu.to_host(array) for name, array in params.items()}, step, number)
    for name, values in host.items():
        with cupy.cuda.Stream(non_blocking=True):
            gpu.delay_stream()
            yield name, gpu.to_gpu(values)


def pushed_from_two_streams(path):
    """As an adapter does: gradients are not borrowed, but reused once the round is over."""
    import cupy

    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    with gpu.using(path):
        mesh, opt = problem.build("mixed", mesh={"device": "cuda"}, ties=TIES)
        engine = opt._engine
        for step in range(3):
            with cupy.cuda.Stream(
                non_blocking=True
            ):  # The weights are complete on a stream that has not waited.
                params = {name: gpu.to_host(array) for name, array in opt.params.items()}
            for number in problem.numbers_of(mesh):
                bucketer = engine.begin_round(problem.MICROBATCH_WEIGHTS[number])
                given = []
                for index, (name, values) in enumerate(some_absent(params, step, number).items()):
                    with streams[index % 2] as stream:
                        gpu.delay_stream()
                        given.append((stream, gpu.to_gpu(values)))
                        bucketer.put(name, given[-1][1], borrowed=False)
                with cupy.cuda.Stream.from_external(streams[2]):
                    engine.end_round()
                engine.record_microbatch(problem.MICROBATCH_WEIGHTS[number], None)
                for stream, gradient in given:
                    with stream:
                        gradient.view(f"i{gradient.itemsize}")[...] = -1
                    stream.synchronize()
            opt.step()
        return opt.digest()
