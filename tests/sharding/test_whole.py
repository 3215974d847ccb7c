"""Rules that need whole tensors, for NumPy: Muon, the user's own, and a mix of rules."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcshard as hs
from hpcshard.sharding.layout import Tensor, plan_layout
from hpcshard.sharding.muon import muon_cost
from hpcshard.sharding.owners import assign_owners, plan_exchange
from support import problem
from support.checkpoints import error_of, same_bits, tree_of
from support.own_rules import GROUPS, Columns, serial

WHOLE = [name for name, rule in GROUPS.items() if isinstance(rule, Columns)]


def trained(steps=4, load=None, save=None, **options):
    mesh, opt = problem.build("mixed", groups=GROUPS, **{"comm_buffer_mb": 0.01, **options})
    if load:
        hs.load(load, opt)
    problem.train(opt, mesh, steps - opt.steps_taken)
    if save:
        hs.save(save, opt)
    return opt.digest(), problem.copies(opt.params)


def test_a_rule_of_the_users_gets_the_serial_bits_in_every_dtype(ranks):
    expected = serial(GROUPS.get, WHOLE, "mixed", 4)
    assert {weight.itemsize for weight in expected.values()} == {2, 4, 8}
    for _, found in ranks(3, lambda: trained(clip_norm=None)):
        assert all(same_bits(found[name], expected[name]) for name in WHOLE)


def test_each_group_trains_as_it_does_under_its_rule_alone(ranks):
    def alone(name):
        mesh, opt = problem.build("mixed", GROUPS.get(name), clip_norm=None)
        problem.train(opt, mesh, 4)
        return opt.params[name]

    def check():
        _, mixed = trained(clip_norm=None)
        assert all(same_bits(mixed[n], alone(n)) for n in ("pair", "out.bias", "layer.bias"))

    ranks(2, check)


def test_one_digest_on_any_ranks_and_across_resizes(ranks, tmp_path):
    ((expected, _),) = ranks(1, lambda: trained(ties={"head": "embed"}))
    ranks(4, lambda: trained(1, save=tmp_path, ties={"head": "embed"}, mesh={"data": 2}))
    ranks(2, lambda: trained(3, tmp_path, tmp_path, ties={"head": "embed"}, comm_buffer_mb=None))
    found = ranks(3, lambda: trained(4, tmp_path, ties={"head": "embed"})[0])
    assert found == [expected] * 3


def test_presum_keeps_one_digest_and_other_reductions_agree(ranks):
    def presummed(**axes):
        mesh, opt = problem.build("mixed", mesh={"presum": 3, **axes}, groups=GROUPS)
        sampler = hs.Sampler(7, mesh, batch=7, microbatch=1)
        for step in range(3):
            for microbatch in sampler.at(step):
                opt.accumulate(problem.gradients(opt.params, step, microbatch.number))
            opt.step()
        return opt.digest()

    ((expected, weights),) = ranks(1, lambda: (presummed(), trained()[1]))

    def check():
        assert presummed(data=2) == presummed(data=4) == expected
        for options in ({"stage": 1}, {"reduction": "native", "mesh": {"data": 2}}):
            np.testing.assert_allclose(trained(**options)[1]["embed"], weights["embed"], atol=1e-5)

    ranks(4, check)


def test_a_tied_weight_keeps_its_state_on_any_stages(ranks, tmp_path):
    def staged(folder, stages, steps):
        mesh, initial = hs.Mesh(pipeline=stages), problem.initial("mixed")
        initial["head"] = initial["embed"].copy()
        own = {
            n: w for n, w in initial.items() if stages == 1 or (n != "embed") == mesh.pipeline.rank
        }
        opt = hs.ShardedOptimizer(own, hs.AdamW(), mesh, groups=GROUPS, ties={"head": "embed"})
        with hs.Run(tmp_path / folder, opt, progress=False) as run:
            for _ in run.steps(steps):
                problem.train(opt, mesh, 1)
        return opt.digest()

    ranks(4, staged, "resized", 2, 1)
    ranks(3, staged, "resized", 1, 2)
    assert ranks(2, staged, "resized", 2, 4) == ranks(1, staged, "whole", 1, 4) * 2


def test_skipped_steps_absent_gradients_and_edits(ranks):
    def check():
        mesh = hs.Mesh()
        ones = np.ones(300, problem.DTYPES["bfloat16"])
        params = {"a": ones, "b": ones.copy()}
        opt = hs.ShardedOptimizer(params, Columns(0.25), mesh, loss_scale=4)
        for value in (np.inf, 4):
            opt.accumulate({"a": ones * ones.dtype.type(value)})
            assert opt.step().skipped == (value == np.inf)
        assert (opt.params["a"] == 0.75).all() and (opt.params["b"] == 1).all()
        opt.params["a"][:150] = 8
        opt.accumulate({"a": ones * 4})
        opt.step()
        assert opt.params["a"].tolist() == [7.75] * 150 + [0.5] * 150

    ranks(3, check)


def test_muon_makes_every_singular_value_about_one(ranks):
    def check():
        rule, gradient = hs.Muon(1.0, weight_decay=0), problem.noise((20, 45), "g")
        opt = hs.ShardedOptimizer({"w": np.zeros((20, 45))}, rule, hs.Mesh())
        opt.accumulate({"w": gradient})
        opt.step()
        u, _, v = np.linalg.svd(gradient, full_matrices=False)
        in_basis = -u.T @ opt.params["w"] @ v.T
        assert 0.6 < in_basis.diagonal().min() < in_basis.diagonal().max() < 1.25
        np.testing.assert_allclose(in_basis, np.diag(in_basis.diagonal()), atol=1e-9)

    ranks(2, check)


@dataclass
class Faulty:
    lr: float
    fault: str

    def update(self, weight, gradient, state, lr):
        weight -= gradient
        if self.fault == "counts":
            self.lr /= 2
        state["value"] = object() if self.fault == "object" else 1 / (self.fault != "raises")
        return weight * 1 if self.fault == "returns" else None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("object", "state of 'pair'['value'] is a object, which a checkpoint cannot hold"),
        ("raises", "the step of Faulty failed: ZeroDivisionError"),
        ("returns", "must change the weight in place"),
        ("counts", "Keep all that changes in `state`"),
    ],
)
def test_a_faulty_rule_is_an_error_on_every_rank_and_changes_no_weight(
    ranks, tmp_path, fault, message
):
    def check():
        mesh, opt = problem.build(groups={"pair": Faulty(0.1, fault)})
        before = opt.digest()
        assert message in error_of(problem.train, opt, mesh, 1)
        assert opt.digest() == before
        assert "in the middle of an update" in error_of(hs.save, tmp_path, opt)
        # New weights leave the half-updated moments as they are.
        hs.load_weights(problem.copies(opt.params), opt, step=0)
        assert "in the middle of an update" in error_of(hs.save, tmp_path, opt)

    ranks(3, check)


def test_bad_rules_and_a_resume_with_another(ranks, tmp_path):
    def check():
        assert "Muon is for matrices, but 'layer.bias'" in error_of(problem.build, rule=hs.Muon())
        assert "or a rule, not <class" in error_of(problem.build, groups={"pair": Columns})
        assert "`update(weight, gradient, state, lr)`" in error_of(problem.build, rule="muon")
        trained(1, save=tmp_path)
        before = tree_of(tmp_path)
        _, opt = problem.build("mixed", groups=GROUPS | {"out.w": hs.Muon()})
        digest, message = opt.digest(), error_of(hs.load, tmp_path, opt)
        assert "state of Columns, but this optimizer's rule is Muon, for 'out.w'" in message
        assert (opt.digest(), tree_of(tmp_path)) == (digest, before)

    ranks(2, check)
    for bad in ({"ns_steps": 1.5}, {"ns_coefficients": (1, 2)}, {"adjust_lr_fn": "rms"}):
        assert f"{next(iter(bad))} must be" in error_of(hs.Muon, **bad)


SHAPES = st.lists(st.tuples(st.integers(0, 900), st.integers(1, 900)), min_size=1, max_size=60)


@settings(max_examples=60)
@given(SHAPES, st.sampled_from([1, 2, 3, 7, 4096]))
def test_no_owner_has_more_than_its_share_and_the_largest_tensor(shapes, replicas):
    sizes = [rows * columns for rows, columns in shapes]
    owners = assign_owners(sizes, [muon_cost(shape, 5) for shape in shapes], replicas)
    assert np.bincount(owners, sizes).max() <= sum(sizes) / replicas + max(sizes)


def test_owners_are_balanced_by_cost_where_sizes_are_equal():
    shapes = [(1024, 1024), (16, 65536)] * 4
    owners = assign_owners([1 << 20] * 8, [muon_cost(shape, 5) for shape in shapes], 2)
    assert sorted(owners[::2]) == sorted(owners[1::2]) == [0, 0, 1, 1]


@settings(max_examples=25)
@given(st.data(), st.lists(st.integers(0, 3000), min_size=1, max_size=7), st.integers(1, 70))
def test_both_ends_of_the_all_to_all_list_the_same_elements(data, sizes, replicas):
    tensors = [Tensor(str(i), (size,), "float32", rule="whole") for i, size in enumerate(sizes)]
    layout = plan_layout(tensors, replicas, data.draw(st.integers(1, 40_000)))
    owners = dict(enumerate(assign_owners(sizes, sizes, replicas)))
    replicated = data.draw(st.sets(st.sampled_from(list(owners))))
    slices = data.draw(st.permutations(range(replicas)))
    plans = [plan_exchange(layout, owners, replicated, slices, me) for me in range(replicas)]

    shards = [[] for _ in range(replicas)]  # Each element is named by its tensor and place.
    for bucket in layout.buckets:
        labels = np.full(bucket.length, -1)
        for s in bucket.segments:
            labels[s.offset :][: s.length] = s.tensor * 10_000 + s.start + np.arange(s.length)
        for me in range(replicas):
            shards[me] += labels.reshape(replicas, -1)[slices[me]].tolist()

    def messages(route, side):
        batches = (getattr(phase, side) for phase in route.phases)
        return [(p, at // 4, n // 4) for b in batches for p, (n, at) in zip(*b, strict=True)]

    queues = {}
    for me, plan in enumerate(plans):
        for peer, at, count in messages(plan.to_owners, "sends"):
            queues.setdefault((me, peer), []).append(shards[me][at : at + count])
    for me, plan in enumerate(plans):
        buffer = np.full(plan.length, -1)
        for peer, at, count in messages(plan.to_owners, "receives"):
            buffer[at : at + count] = queues[peer, me].pop(0)
        for span in plan.local:
            buffer[span.in_buffer :][: span.length] = shards[me][span.in_shard :][: span.length]
        assert plan.offsets.keys() == {t for t in owners if owners[t] == me} | replicated
        for tensor, at in plan.offsets.items():
            assert (
                buffer[at:][: sizes[tensor]] == tensor * 10_000 + np.arange(sizes[tensor])
            ).all()
    assert not any(queues.values())
