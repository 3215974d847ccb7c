"""Tunes a causal language model with LoRA, through Hugging Face's Trainer, on any number of ranks.

    mpiexec -n 2 python trainer_lora.py

Stop it with Ctrl-C and start it on other ranks: it resumes. The last line is a digest of the
weights, which neither ranks nor stops change. But for that line and the import of Trainer, this is
a serial script. It teaches sums to a tiny new model, or to the pretrained one that --model names.
"""

import os

# The bits of a matrix product depend on the number of threads. Torch reads this on import.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import argparse

import peft
import torch
import transformers

from hpcshard.torch.transformers import Trainer  # In place of: from transformers import Trainer


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=200, help="the total to reach")
    parser.add_argument("--run-dir", default="runs/lora", help="for checkpoints and the adapter")
    options = parser.parse_args(argv)

    transformers.set_seed(0)
    if options.model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    else:
        tokenizer = transformers.ByT5Tokenizer(extra_ids=0)  # Bytes, which need no download.
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.2, **sizes
        )
        model = transformers.LlamaForCausalLM(config)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1)

    pairs = torch.randint(200, (500, 2)).tolist()
    samples = [tokenizer(f"{a} + {b} = {a + b}") for a, b in pairs]
    args = transformers.TrainingArguments(
        options.run_dir,
        per_device_train_batch_size=4,  # A microbatch.
        gradient_accumulation_steps=6,  # A step's microbatches, over all ranks.
        max_steps=options.steps,
        learning_rate=1e-2,
        lr_scheduler_type="constant_with_warmup",  # So that a larger --steps extends the run.
        warmup_steps=5,
        eval_strategy="epoch",
        save_steps=50,
        use_cpu=not torch.cuda.is_available(),
        full_determinism=torch.cuda.is_available(),
    )
    trainer = Trainer(
        peft.get_peft_model(model, lora),
        args,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=samples[:450],
        eval_dataset=samples[450:],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model(f"{options.run_dir}/adapter")

    digest = trainer.optimizer.digest()
    if trainer.is_world_process_zero():
        print(f"weights {digest}")


if __name__ == "__main__":
    main()
