"""hpcshard.torch.transformers.Trainer, against the stock Trainer in one process."""

import contextlib
import io
import json
import os
import random
import runpy
import signal
import types
from unittest import mock

import numpy as np
import pytest

from hpcshard.cli.main import main as command
from support import torch_models as tm
from support.launcher import EXAMPLES

torch = tm.torch
TIMES = ("runtime", "per_second", "preparation_time")


def libraries():
    """In the ranks only, which have imported the slow ones."""
    import peft
    import transformers

    from hpcshard.torch.transformers import Trainer

    return transformers, peft, Trainer


def samples(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{"input_ids": rng.integers(1, 20, rng.integers(3, 9)).tolist()} for _ in range(count)]


def padded(rows):
    rows = [torch.tensor(row["input_ids"]) for row in rows]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": tokens != 0, "labels": labels}


def noisy(rows):
    batch = padded(rows)
    return batch | {"labels": batch["labels"].masked_fill(torch.rand(len(rows), 1) < 0.2, 1)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(samples(self.count, self.epoch))


def accuracy(found, compute_result=None):
    hits = np.asarray(found.predictions)[:, :-1] == np.asarray(found.label_ids)[:, 1:]
    return {"hits": int(hits.sum()), "rows": len(hits), "last": int(bool(compute_result))}


def trainer(
    folder, *, stock=False, lora=False, dropout=0.0, subclass=None, given=None, **arguments
):
    """29 samples make 15 batches, the last of one sample, and so steps of 4, 4, 4 and 3."""
    transformers, peft, kind = libraries()
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "initializer_range": 0.3}
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    tokens = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **drops, **tokens))
    model.loss_type = "ForCausalLM"
    if lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    defaults = {
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 10},
        **{"learning_rate": 0.03, "warmup_steps": 2, "adam_epsilon": 1e-3, "weight_decay": 0.1},
        **{"max_grad_norm": 0.5, "logging_steps": 2, "per_device_eval_batch_size": 3},
        **{"use_cpu": True, "disable_tqdm": True, "include_num_input_tokens_seen": "non_padding"},
    }
    options = {
        **{"data_collator": padded, "train_dataset": samples(29), "eval_dataset": samples(11, 1)},
        "compute_metrics": accuracy,
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
    }
    kind = transformers.Trainer if stock else kind
    args = transformers.TrainingArguments(str(folder), **defaults | arguments)
    return (subclass(kind) if subclass else kind)(model, args, **options | (given or {}))


def callback(**methods):
    transformers = libraries()[0]
    methods = {
        name: lambda _, args, state, control, method=method, **__: method(state, control)
        for name, method in methods.items()
    }
    return type("Callback", (transformers.TrainerCallback,), methods)()


def stop_at(step, one):
    """Sends the last rank a stop signal in that step."""

    def send(state, _):
        if state.global_step == step and one.mesh.rank == one.mesh.size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    return callback(on_step_end=send)


def outcome(one, stop=None):
    """What training leaves, or the exit status."""
    if stop:
        one.add_callback(stop_at(stop, one))
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            one.train()
    except SystemExit as exit:
        return exit.code
    logs = [
        {name: value for name, value in log.items() if not name.endswith(TIMES)}
        for log in one.state.log_history
    ]
    return types.SimpleNamespace(
        weights=torch.cat([p.detach().float().flatten() for p in one.model.parameters()]).numpy(),
        logs=logs,
        step=one.state.global_step,
        best=one.state.best_global_step,
        printed=output.getvalue(),
    )


def assert_like(found, serial, tolerance=2e-5):
    assert (found.step, found.best) == (serial.step, serial.best)
    np.testing.assert_allclose(
        found.weights, serial.weights, rtol=0, atol=tolerance, equal_nan=False
    )
    assert found.logs == [pytest.approx(log, rel=tolerance) for log in serial.logs]


def two_passes(kind):
    class Adversarial(kind):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            self.accelerator.backward(loss)
            model(**inputs).logits.square().mean().backward()
            return loss.detach()

    return Adversarial


def mean_of_batches(kind):
    class Mean(kind):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs, return_outputs)

    return Mean


def own_loaders(kind):
    class Plain(kind):
        def get_train_dataloader(self):
            options = {"collate_fn": padded, "generator": torch.Generator().manual_seed(5)}
            whole = self.train_dataset[:28]  # So the loop never meets the sampler's end.
            return torch.utils.data.DataLoader(whole, 2, shuffle=True, **options)

        def get_eval_dataloader(self, eval_dataset=None):
            return torch.utils.data.DataLoader(self.eval_dataset, 3, collate_fn=padded)

    return Plain


def with_grad_scaler(kind):
    """As on a GPU with fp16. The second step overflows."""

    class Scaled(kind):
        def compute_loss(self, *arguments, **options):
            loss = super().compute_loss(*arguments, **options)
            return loss * 1e36 if self.state.global_step == 1 else loss

    def start(*arguments, **options):
        real = libraries()[0].trainer.Accelerator

        def accelerator(**options):
            made = real(**options)
            made.scaler = torch.amp.GradScaler("cpu")
            return made

        with mock.patch("transformers.trainer.Accelerator", accelerator):
            return Scaled(*arguments, **options)

    return start


def early_stopping():
    return {"callbacks": [libraries()[0].EarlyStoppingCallback(3, 10.0)]}


BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
WORST = BEST | {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 1}
EPOCHS = {"max_steps": -1, "num_train_epochs": 2, "eval_strategy": "epoch", "eval_on_start": True}
STREAMS = {"train_dataset": Stream(21), "eval_dataset": Stream(8)}
REENTRANT = {"activation_checkpointing_kwargs": {"use_reentrant": True}}
PLATEAU = {
    **{"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"},
    **{"lr_scheduler_kwargs": {"patience": 1, "threshold": 0.5}, "batch_eval_metrics": True},
}
CASES = {
    "the best of LoRA": lambda: WORST | {"lora": True, "activation_checkpointing": True},
    "early stopping": lambda: BEST | {"max_steps": 20, "given": early_stopping()},
    "streams": lambda: {"given": STREAMS, "eval_strategy": "epoch", "subclass": mean_of_batches},
    "by length": lambda: (
        EPOCHS
        | REENTRANT
        | {"train_sampling_strategy": "group_by_length", "activation_checkpointing": True}
    ),
    "own loaders": lambda: (
        EPOCHS
        | {"subclass": own_loaders, "lora": True, "optim": "adafactor", "save_strategy": "epoch"}
    ),
    "two passes": lambda: PLATEAU | {"subclass": two_passes, "optim": "sgd", "max_grad_norm": 0},
}


def trained(folder, case, stop=None, **changes):
    options = CASES[case]()
    given = options.get("given", {}) | changes.pop("given", {})
    return outcome(trainer(folder, **options | changes | {"given": given}), stop)


@pytest.mark.parametrize("case", CASES)
def test_it_takes_the_stock_steps_across_resizes(ranks, tmp_path, case):
    (serial,) = ranks(1, lambda: trained(tmp_path / "stock", case, stock=True))
    assert ranks(2, trained, tmp_path / "run", case, 4) == [75, 75]  # Where an epoch ends.
    assert ranks(3, trained, tmp_path / "run", case, 7) == [75, 75, 75]
    first, second = ranks(2, trained, tmp_path / "run", case)
    for found in (first, second):
        for summary in (found.logs[-1], serial.logs[-1]):
            summary.pop("train_loss", None)  # Of one launch, as after a stock resume.
        assert_like(found, serial)
    assert "train_loss" in first.printed and not second.printed
    stock, ours = ({p.name for p in (tmp_path / n).glob("checkpoint-*")} for n in ("stock", "run"))
    assert stock == ours != set()


def test_random_draws_keep_their_bits_with_presum_and_overlap(ranks, tmp_path):
    def go(name, stop=None, **given):
        given |= {"data_collator": noisy, "presum": 2}
        return trained(tmp_path / name, "by length", stop, lora=True, dropout=0.2, given=given)

    assert ranks(2, lambda: go("run", 3, overlap=True)) == [75, 75]
    assert ranks(3, go, "run", 6) == [75, 75, 75]
    (resized,), (whole,) = ranks(1, go, "run"), ranks(1, go, "whole")
    assert resized.weights.tobytes() == whole.weights.tobytes()
    assert resized.logs[:-1] == whole.logs[:-1]


def test_a_callback_keeps_its_state_and_its_draws_across_resizes(ranks, tmp_path):
    def go(name, stop=None, stock=False):
        transformers = libraries()[0]

        class Curriculum(
            transformers.TrainerCallback, transformers.trainer_callback.ExportableState
        ):
            def __init__(self, epochs=0):
                self.epochs, self.draws = epochs, []

            def state(self):
                return {"args": {"epochs": self.epochs}, "attributes": {"draws": self.draws}}

            def on_epoch_begin(self, *_, **__):
                self.epochs += 1
                one.train_dataset[:] = samples(29, self.epochs + np.random.randint(1000))

            def on_step_end(self, *_, **__):
                self.draws.append(random.random())

        one = trainer(tmp_path / name, stock=stock, given={"callbacks": [own := Curriculum()]})
        return outcome(one, stop), vars(own)

    ((serial, state),) = ranks(1, lambda: go("stock", stock=True))
    ranks(2, go, "run", 4), ranks(1, go, "run", 6)
    for found, resumed in ranks(2, go, "run"):
        assert resumed == state and state["epochs"] == 3
        np.testing.assert_allclose(found.weights, serial.weights, rtol=0, atol=2e-5)


def test_bfloat16_and_loss_scaling(ranks, tmp_path):
    def go(stock):
        def one(name, **options):
            return outcome(
                trainer(tmp_path / f"{name}-{stock}", stock=stock, max_steps=3, **options)
            )

        names = ("adamw_torch", "adamw_torch_fused")  # Only the latter's schedule ignores a skip.
        options = {"subclass": with_grad_scaler, "max_grad_norm": 0}
        scaled = [one(name, optim=name, **options).weights for name in names]
        return one("half", bf16=True), scaled

    ((half, scaled),), (found, _) = ranks(1, go, True), ranks(2, go, False)
    assert_like(found[0], half, 1e-6)  # Four microbatches scale the loss by a power of two.
    np.testing.assert_allclose(found[1], scaled, rtol=0, atol=2e-5, equal_nan=False)


def test_a_finished_run_stays_so_unless_it_is_extended(ranks, tmp_path):
    def go(name, steps, **options):
        return outcome(trainer(tmp_path / name, max_steps=steps, **options))

    def early():
        return trained(tmp_path / "early", "early stopping")

    first, again = ranks(2, early)[0], ranks(1, early)[0]
    assert first.step == again.step == 8 and first.weights.tobytes() == again.weights.tobytes()

    # The warm-up is the same in a schedule of any length.
    (serial,) = ranks(1, lambda: go("stock", 7, stock=True))
    assert ranks(2, go, "run", 2)[0].step == ranks(1, go, "run", 2)[0].step == 2
    np.testing.assert_allclose(ranks(3, go, "run", 7)[0].weights, serial.weights, atol=2e-5)


@pytest.mark.parametrize("hook", ["on_step_end", "on_step_begin", "on_substep_end"])
def test_one_rank_may_ask_for_a_save_and_the_end(ranks, tmp_path, hook):
    def go():
        def ask(state, control):
            if one.mesh.rank == 1 and state.global_step == (2 if hook == "on_step_end" else 1):
                control.should_save = control.should_training_stop = True

        one = trainer(tmp_path, given={"callbacks": [callback(**{hook: ask})]})
        return outcome(one).step

    assert ranks(2, go) == [2, 2]
    assert (tmp_path / "checkpoint-2" / "model.safetensors").exists()


def test_workers_that_persist_keep_the_order_of_a_weighted_sampler(ranks, tmp_path):
    def weighted(kind):
        sampler = torch.utils.data.WeightedRandomSampler(torch.arange(1.0, 30), 4)
        return type("Weighted", (kind,), {"_get_train_sampler": lambda *_: sampler})

    def go(stock):
        options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
        options |= {"eval_strategy": "epoch", "max_steps": 3, "subclass": weighted}
        return outcome(trainer(tmp_path / str(stock), stock=stock, **options))

    assert_like(*ranks(1, go, False), *ranks(1, go, True))


def test_a_stop_says_why(ranks, tmp_path):
    def go():
        with contextlib.redirect_stderr(io.StringIO()) as said:
            outcome(trainer(tmp_path), stop=1)
        return said.getvalue()

    first, second = ranks(2, go)
    assert "saved step 1 and stopped: SIGUSR1" in first and "stopped" not in second


def test_a_killed_job_goes_on_from_its_last_save(ranks, tmp_path):
    def go(name, dies=None):
        def die(state, _):
            if state.global_step == dies:
                raise SystemExit(9)

        given = {"callbacks": [callback(on_step_end=die)]}
        return outcome(trainer(tmp_path / name, max_steps=6, save_steps=3, given=given))

    assert ranks(1, go, "run", 5) == [9]
    assert [path.name[-1] for path in (tmp_path / "run").glob("step-*")] == ["3"]
    found, whole = ranks(2, go, "run")[0], ranks(1, go, "whole")[0]
    assert found.weights.tobytes() == whole.weights.tobytes() and found.logs[:-1] == whole.logs[:-1]


def test_predictions_are_the_stock_ones_and_each_is_computed_once(ranks, tmp_path):
    def go(stock):
        one = trainer(tmp_path, stock=stock, include_for_metrics=["inputs", "loss"])
        one.preprocess_logits_for_metrics = None
        one.compute_metrics = lambda found: {"sum": found.inputs.sum() + found.losses.sum()}
        if not stock and one.mesh.rank:  # As a head that no seed has fixed.
            torch.nn.init.normal_(one.model.lm_head.weight)
        calls = []
        one.model.register_forward_hook(lambda *_: calls.append(1))
        return one.predict(samples(11, 2)), len(calls)

    ((serial, batches),), results = ranks(1, go, True), ranks(3, go, False)
    assert batches == 4 and [calls for _, calls in results] == [2, 1, 1]
    for found, _ in results:
        np.testing.assert_array_equal(found.predictions, serial.predictions)
        np.testing.assert_array_equal(found.label_ids, serial.label_ids)
        for name in ("test_loss", "test_sum"):
            assert found.metrics[name] == serial.metrics[name]


def test_the_example_keeps_its_digest_and_its_folder_is_a_run(ranks, tmp_path):
    def go(name, steps):
        example = runpy.run_path(EXAMPLES / "trainer_lora.py")
        with contextlib.redirect_stdout(io.StringIO()) as output:
            example["main"](["--run-dir", str(tmp_path / name), "--steps", str(steps)])
        return output.getvalue().splitlines()[-1:]

    ranks(2, go, "run", 2), ranks(3, go, "run", 4)
    ((resized,),), (whole, silent) = ranks(1, go, "run", 6), ranks(2, go, "whole", 6)
    assert resized.startswith("weights ") and whole == [resized] and not silent

    lines = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    assert [row["ranks"] for row in rows] == [2, 2, 3, 3, 1, 1]
    assert rows[-1]["loss"] < rows[0]["loss"] and rows[-1]["eval_loss"] < rows[1]["eval_loss"]
    assert command(["report", str(tmp_path / "run")]) == 0
    assert command(["export", str(tmp_path / "run"), str(tmp_path / "all.safetensors")]) == 0

    from safetensors.numpy import load_file

    exported = load_file(tmp_path / "all.safetensors")
    adapter = load_file(tmp_path / "run" / "adapter" / "adapter_model.safetensors")
    assert len(adapter) == 28
    for name, value in adapter.items():
        np.testing.assert_array_equal(exported[name.replace(".weight", ".default.weight")], value)


def test_what_cannot_work_is_refused(ranks, tmp_path):
    def overriding(name, method):
        return lambda kind: type("Mine", (kind,), {name: method})

    def second_pass(self, model, inputs, **options):
        self.accelerator.backward(model(**inputs).loss)
        return model(**inputs).loss

    def check():
        flags = ("auto_find_batch_size", "ignore_data_skip", "save_on_each_node")
        for name in (*flags, "enable_jit_checkpoint"):
            with tm.refused(f"remove {name}"):
                trainer(tmp_path, **{name: True})
        with tm.refused("dataloader_in_order"):
            trainer(tmp_path, dataloader_in_order=False)
        with tm.refused("optim='lomo'"):
            trainer(tmp_path, optim="lomo")
        with tm.refused("Mine overrides get_batch_samples"):
            trainer(tmp_path, subclass=overriding("get_batch_samples", print))
        with tm.refused("4 batches made 8 backward passes"):
            trainer(tmp_path / "passes", subclass=overriding("compute_loss", second_pass)).train()

        outcome(one := trainer(tmp_path / "run", max_steps=2, save_steps=1))
        with tm.refused("trains once"):
            one.train()
        with tm.refused("gradient_accumulation_steps is 2, but the run .* has 4"):
            trainer(tmp_path / "run", gradient_accumulation_steps=2).train()
        with tm.refused("batches in an epoch is 5"):
            trainer(tmp_path / "run", given={"train_dataset": samples(10)}).train()
        with tm.refused("cannot go on from .*checkpoint-1"):
            trainer(tmp_path / "run").train(str(tmp_path / "run" / "checkpoint-1"))
        assert trainer(tmp_path / "run", max_steps=3).train(True).global_step == 3
        with tm.refused("cannot go on from .*checkpoint-1"):
            trainer(tmp_path / "stock").train(resume_from_checkpoint=True)
        with tm.refused("seed is 0 on rank 0 but 1 on rank 1"):
            trainer(tmp_path / "seeds", seed=one.mesh.rank).train()
        with tm.refused("ends sooner on some ranks"):
            one.evaluate(Stream(3 + one.mesh.rank))

    ranks(1, lambda: outcome(trainer(tmp_path / "stock", stock=True, max_steps=1)))
    ranks(2, check)
