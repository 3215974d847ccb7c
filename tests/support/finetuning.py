"""Runs examples/finetune_hf.py on a tiny model in a folder, with no network."""

import contextlib
import io
import runpy

from support import torch_models as tm
from support.launcher import EXAMPLES

WORDS = ["?", "the", "quick", "brown", "fox", "jumps", "över", "a", "lazy", "dog"]
TEXT = (" ".join(WORDS[1:]) + "\n") * 20


def make_model(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("[ \n]"), "removed")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    tm.torch.manual_seed(0)
    tm.tiny_gpt2(0.1, len(WORDS)).save_pretrained(folder)


def finetune(folder, *arguments):
    example = runpy.run_path(EXAMPLES / "finetune_hf.py")
    files = ["--model", folder / "base", "--text", folder / "text", "--run-dir", folder / "run"]
    sizes = ["--length", 8, "--batch", 6, "--held-out", 3, "--lr", 0.02, "--warmup", 8]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        example["main"](example["parse"](list(map(str, [*files, *sizes, *arguments]))))
    return output.getvalue()


def generate(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer("the quick", return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(prompt, max_new_tokens=4)[0])
