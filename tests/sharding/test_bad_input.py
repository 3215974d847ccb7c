"""Every mistake raises on every rank, names its cause, and leaves the optimizer usable."""

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.sharding.model import tensors_of
from support import problem

ONES = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hs.AdamW(lr=-1), "lr must be a finite number of at least 0, not -1"),
        (lambda: hs.AdamW(lr="1e-3"), "lr must be a finite number"),
        (lambda: hs.Adam(betas=(0.9, 1.0)), "betas must each be below 1"),
        (lambda: hs.Adam(betas=0.9), "betas must be a pair"),
        (lambda: hs.Adam(eps=np.nan), "eps must be a finite number"),
        (lambda: hs.SGD(maximize="no"), "maximize must be one of False, True"),
        (lambda: hs.SGD(nesterov=True), "needs a momentum above 0"),
        (lambda: hs.LossScale(backoff_factor=1), "backoff_factor below 1"),
        (lambda: hs.cosine_schedule(1e-3, 0), "steps must be a whole number"),
        (lambda: hs.ShardedOptimizer({"w": ONES}, hs.SGD(), None), "must be an hpcshard.Mesh"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(hs.HpcshardError, match=message):
        make()


BAD_SETUPS = [
    ({"params": ONES}, "expected arrays in dicts, lists or tuples, but a ndarray came"),
    ({"params": {}}, "params is empty"),
    ({"params": {3: ONES}}, "names must be non-empty strings"),
    ({"params": {"w": [1.0]}}, "'w.0' must be a NumPy or CuPy array, not a float"),
    ({"params": {"w": np.arange(3)}}, "'w' has dtype int64"),
    ({"params": {"w": ONES.astype(">f4")}}, "'w' has dtype >f4"),
    ({"params": {"w": ONES, "v": ONES}}, "'w' and 'v' share their memory"),
    ({"rule": hs.AdamW}, "rule must be an hpcshard.AdamW"),
    ({"clip_norm": 0}, "clip_norm must be a finite number above 0"),
    ({"comm_buffer_mb": -4}, "comm_buffer_mb must be a finite number above 0"),
    ({"stage": 3}, "stage must be one of 1, 2, not 3"),
    ({"reduction": "ring"}, "reduction must be one of"),
    ({"loss_scale": "auto"}, "loss_scale must be 'dynamic'"),
    ({"ties": {"w": "head"}}, "'head', which is not a parameter"),
    ({"ties": {"a": "b", "b": "w"}}, "itself an alias"),
    ({"ties": [("a", "w")]}, "ties must be a dict"),
    ({"ties": {"v": "w"}, "params": {"w": ONES, "v": ONES[1:]}}, r"'v' is float32 \(2,\)"),
    ({"groups": {"*.bias": {"lr": 0}}}, r"groups: '\*.bias' matches no parameter"),
    ({"groups": {"w": {"decay": 0}}}, "keys among 'lr', 'betas'"),
    ({"groups": {"w": {"lr": -1}}}, "lr must be a finite number"),
    ({"frozen": "emb"}, "frozen: 'emb' matches no parameter"),
]
DISAGREEMENTS = [
    ({"params": {"w": ONES[:2]}}, r"parameter 'w' is .*\(3,\).* on rank 0 but .*\(2,\).* rank 2"),
    ({"params": {"w": ONES.astype(np.float64)}}, "float32.* on rank 0 but .*float64"),
    ({"params": {"w": ONES}}, "parameter 'b' is .* but missing on rank 2"),
    ({"params": {"b": ONES + 1, "w": ONES}}, "order of the parameters"),
    ({"params": {"w": np.arange(3)}}, "on rank 2: parameter 'w' has dtype int64"),
    ({"rule": hs.AdamW(lr=0.1)}, "lr=0.001.* on rank 0 but .*lr=0.1"),
    ({"clip_norm": 1}, "clip_norm is None on rank 0 but 1.0 on rank 2"),
    ({"comm_buffer_mb": 1}, "comm_buffer_mb is None on rank 0 but 1.0 on rank 2"),
    ({"stage": 0}, "on rank 2: stage must be"),
]


@pytest.mark.parametrize(("cases", "culprits"), [(BAD_SETUPS, (0, 1, 2)), (DISAGREEMENTS, (2,))])
def test_bad_setups(ranks, cases, culprits):
    def attempt():
        mesh = hs.Mesh()
        good = {"params": {"w": ONES, "b": ONES + 1}, "rule": hs.AdamW(), "mesh": mesh}
        for changes, message in cases:
            with pytest.raises(hs.HpcshardError, match=message):
                hs.ShardedOptimizer(**good | (changes if mesh.rank in culprits else {}))

    ranks(3, attempt)


def test_an_undeclared_tie_by_transposing_is_refused():
    weight = np.ones((2, 3))
    with pytest.raises(hs.HpcshardError, match="'embed' and 'head' share their memory"):
        tensors_of({"embed": weight, "head": weight.T}, ties={})


BAD_GRADIENTS = [
    ({"piar": ONES}, "gradient 'piar' belongs to no parameter. The names are 'embed'"),
    ({"pair": ONES}, r"'pair' has shape \(3,\), but its parameter has shape \(2,\)"),
    ({"pair": np.ones(2)}, "'pair' has dtype float64, but its parameter has dtype float32"),
    ({"pair": [1.0, 2.0]}, "'pair' is a builtins.list"),
    ({"pair": None}, "'pair' is a builtins.NoneType"),
]


def test_a_refused_call_raises_everywhere_and_loses_nothing(ranks):
    calls = [({"grads": grads}, message) for grads, message in BAD_GRADIENTS] + [
        ({"grads": ONES}, "must be a mapping from names to arrays"),
        ({"grads": {}, "weight": -1}, "weight must be a finite number of at least 0"),
        ({"grads": {}, "loss": ONES}, "loss must be one number"),
    ]

    def train(calls):
        mesh, opt = problem.build()
        grads = problem.gradients(opt.params, 0, mesh.rank)
        opt.accumulate(grads)
        for arguments, message in calls:
            with pytest.raises(hs.HpcshardError, match=f"on rank 1: .*{message}"):
                if mesh.rank == 2:
                    opt.step()
                else:
                    opt.accumulate(**arguments if mesh.rank == 1 else {"grads": grads})
        return opt.step(), opt.digest()

    assert ranks(3, train, calls) == ranks(3, train, [])


def test_a_bad_item_of_an_iterator_raises_everywhere_and_the_step_can_be_redone(ranks):
    items = [(next(iter(grads.items())), message) for grads, message in BAD_GRADIENTS] + [
        (ONES, r"iterator of \(name, array\) pairs"),
        (("out.bias", np.ones(11, np.float32)), "'out.bias' came twice"),
    ]

    def train(items):
        mesh, opt = problem.build(comm_buffer_mb=0.002)
        for item, message in items:
            grads = list(problem.gradients(opt.params, 0, 0).items())
            if mesh.rank == 1:
                grads.insert(3, item)
            with pytest.raises(hs.HpcshardError, match=f"on rank 1: .*{message}.*discarded"):
                opt.step() if mesh.rank == 2 else opt.accumulate(iter(grads))
        return problem.train(opt, mesh, 2), opt.digest()

    assert ranks(3, train, items) == ranks(3, train, [])


def test_an_iterators_own_exception_passes_through(ranks):
    def failing():
        yield "out.bias", np.ones(11, np.float32)
        raise KeyError("mine")

    def train(fail):
        mesh, opt = problem.build()
        if fail:
            with pytest.raises(KeyError, match="mine"):
                opt.accumulate(failing())
        if mesh.size > 1:
            with pytest.raises(hs.HpcshardError, match="interrupted by an exception"):
                opt.step()
            with pytest.raises(hs.HpcshardError, match=r"digest\(\) cannot follow a step"):
                opt.digest()
            return None
        return problem.train(opt, mesh, 1)

    assert ranks(1, train, True) == ranks(1, train, False)
    ranks(2, train, True)


def test_learning_rates_that_differ_or_are_not_numbers(ranks):
    def attempt():
        mesh = hs.Mesh()
        for lr, message in [
            (lambda step: 0.1 * (mesh.rank + 1), r"lr \[0.1\].* on rank 0 but .*lr \[0.2\]"),
            (lambda step: None, r"lr\(0\) must be a finite number"),
            (lambda step: np.nan if mesh.rank else 0.1, r"on rank 1: lr\(0\) must be a finite"),
        ]:
            opt = hs.ShardedOptimizer({"w": ONES}, hs.SGD(lr=lr), mesh)
            opt.accumulate({"w": ONES})
            with pytest.raises(hs.HpcshardError, match=message):
                opt.step()
            assert (opt.steps_taken, opt.params["w"].tolist()) == (0, [1, 1, 1])

    ranks(2, attempt, timeout=60)


def test_two_optimizers_called_out_of_turn(ranks):
    def attempt():
        mesh = hs.Mesh()
        both = [hs.ShardedOptimizer({"w": ONES}, hs.SGD(), mesh) for _ in range(2)]
        with pytest.raises(hs.HpcshardError, match="different optimizers"):
            both[mesh.rank].accumulate({"w": ONES})

    ranks(2, attempt)


def test_the_digest_catches_an_edit_on_one_rank(ranks):
    def attempt():
        mesh, opt = problem.build()
        opt.params["out.w"][3, 4] += mesh.rank == 2
        with pytest.raises(hs.HpcshardError, match=r"edit was not made alike.*'out.w'.*rank 2"):
            opt.digest()

    ranks(3, attempt)


def test_stages_must_hold_different_parameters_and_the_same_microbatches(ranks):
    def attempt():
        mesh = hs.Mesh(pipeline=2)
        with pytest.raises(hs.HpcshardError, match="'w' is on pipeline stages 0 and 1"):
            hs.ShardedOptimizer({"w": ONES}, hs.SGD(), mesh)
        opt = hs.ShardedOptimizer({f"w{mesh.rank}": ONES}, hs.SGD(), mesh)
        opt.accumulate({f"w{mesh.rank}": ONES}, weight=1 + mesh.rank)
        with pytest.raises(hs.HpcshardError, match=r"weights add up to \[1.0, 2.0\]"):
            opt.step()

    ranks(2, attempt)
