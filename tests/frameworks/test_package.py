"""The Python package beside Horovod and Transformers."""

import os
import re
from pathlib import Path

from harness.paths import BUILD

ENVIRONMENTS = Path(os.environ["SGANG_ENVIRONMENTS"])


def test_the_horovod_template_needs_only_its_import_changed(cluster):
    """On Horovod's own PyTorch and Python, with one seed, to the last digit that is printed."""
    cluster.run("sgang", "new", "horovod")
    script = cluster.path / "horovod_train.py"
    text = script.read_text().replace("hvd.init()", "hvd.init(); torch.manual_seed(0)")
    text = text.replace("range(100)", "range(5)").replace(":.2f", ":.6f")
    setup = f"--set=setup=export PATH={ENVIRONMENTS}/horovod/bin:$PATH"
    path = f"--set=env.PYTHONPATH={BUILD}/share/sgang/python"
    results = []
    for package in ("horovod", "sgang"):
        script.write_text(text.replace("import horovod.torch", f"import {package}.torch"))
        output = cluster.run(
            "sgang", "submit", "--wait", "horovod.yaml", setup, path, seconds=300
        ).out
        results.append(sorted(re.findall(r"rank \d of 2.*|slope .*", output)))
    assert len(results[0]) == 3
    assert results[0] == results[1]


MAKE_MODEL = """
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

words = Tokenizer(models.WordLevel(unk_token="?"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
trainer = trainers.WordLevelTrainer(special_tokens=["?"])
words.train(["/usr/share/common-licenses/Apache-2.0"], trainer)
PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("small")
sizes = dict(vocab_size=words.get_vocab_size(), n_embd=32, n_layer=2, n_head=2)
GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained("small")
"""
COMPARE = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokens = AutoTokenizer.from_pretrained("finetuned")("the Work and the License", return_tensors="pt")
logits = {}
for folder in ("small", "finetuned", "exported"):
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    logits[folder] = model(tokens["input_ids"]).logits
assert torch.equal(logits["finetuned"], logits["exported"])
assert not torch.allclose(logits["finetuned"], logits["small"])
"""


def test_the_finetuning_template_survives_a_death_and_its_export_loads(cluster):
    python = ENVIRONMENTS / "frameworks/bin/python"
    cluster.run(python, "-c", MAKE_MODEL, seconds=300)
    cluster.run("sgang", "new", "pytorch-finetune")
    job = cluster.path / "pytorch-finetune.yaml"
    job.write_text(job.read_text().replace("distilbert/distilgpt2", "small"))
    changes = (f"setup=export PATH={python.parent}:$PATH", "env.SGANG_FAULTS=1:step.reduced:4")
    cluster.run(
        "sgang", "submit", "--wait", job, *(f"--set={each}" for each in changes), seconds=600
    )
    status = cluster.get("pytorch-finetune")
    assert (status["step"], status["replacements"], status["restarts"]) == (10, 1, 0)
    cluster.run("sgang", "checkpoint", "export", "checkpoints/pytorch-finetune", "exported/")
    cluster.run(python, "-c", COMPARE, seconds=300)
