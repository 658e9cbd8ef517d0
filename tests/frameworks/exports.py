"""Trains small Hugging Face models, exports each, and loads it with the library that made it."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import sgang

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
PROBE = torch.arange(1, 13)[None]


def llama(kind=AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, **settings)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    return kind.from_pretrained("base")


def lora(**settings):
    usual = {"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**usual | settings)


def compiled(module):
    return torch.compile(module, backend="eager")


def outputs(model):
    with torch.no_grad():
        return model.eval()(input_ids=PROBE).logits


def train(model):
    """Gives the trained model's outputs."""
    before = outputs(model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.02)
    loader = DataLoader(torch.randint(1, 50, (8, 12)), batch_size=4)
    run = sgang.Run(model.train(), optimizer, loader, checkpoint="run")
    for batch in run.steps(3):
        optimizer.zero_grad()
        run.backward(model(input_ids=batch).logits.float().square().mean())
        optimizer.step()
    after = outputs(model)
    assert not torch.allclose(before, after, atol=1e-3)
    return after


def export(to="out/", status=0):
    done = subprocess.run(["sgang", "checkpoint", "export", "run", to], capture_output=True)
    assert done.returncode == status, done
    return done.stderr.decode()


def names(path):
    return sorted(load_file(path))


class Exports(unittest.TestCase):
    def setUp(self):
        os.chdir(tempfile.mkdtemp(dir=HOME))

    def each(self, cases):
        for name, case in cases.items():
            self.setUp()
            yield self.subTest(name), case

    def assert_whole_model(self, model, kind=AutoModelForCausalLM):
        trained = train(model)
        export()
        loaded, report = kind.from_pretrained("out", output_loading_info=True)
        assert not any(report.values()), report
        assert torch.equal(outputs(loaded), trained)
        return loaded

    def assert_adapter(self, model):
        trained = train(model)
        export()
        base = type(model.get_base_model()).from_pretrained("base")
        loaded = peft.PeftModel.from_pretrained(base, "out")
        torch.testing.assert_close(outputs(loaded), trained, rtol=0, atol=1e-6)

    def assert_refused(self, model, reason):
        train(model)
        assert reason in export(status=2)
        assert not os.path.exists("out")
        export("bare.safetensors")
        model.load_state_dict(load_file("bare.safetensors"), strict=True)

    def test_a_model_has_the_files_that_its_library_writes(self):
        def neox():
            return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES))

        for test, make in self.each(
            {
                "untied": llama,
                "tied": lambda: llama(tie_word_embeddings=True),
                "bfloat16": lambda: AutoModelForCausalLM.from_pretrained(
                    llama().name_or_path, dtype=torch.bfloat16
                ),
                "from a config": neox,
            }
        ):
            with test:
                model = make()
                model.generation_config.max_new_tokens = 7
                self.assert_whole_model(model)
                model.save_pretrained("theirs")
                assert sorted(os.listdir("out")) == sorted(os.listdir("theirs"))
                for file in ("config.json", "generation_config.json"):
                    assert Path("out", file).read_text() == Path("theirs", file).read_text()
                assert names("out/model.safetensors") == names("theirs/model.safetensors")

    def test_a_model_whose_saved_names_are_not_its_own(self):
        vision = {key: value for key, value in SIZES.items() if "hidden" in key or "heads" in key}
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4),
            text_config=transformers.LlamaConfig(**SIZES),
        )
        model = transformers.LlavaForConditionalGeneration(config)
        self.assert_whole_model(model, type(model))
        model.save_pretrained("theirs")
        assert names("out/model.safetensors") == names("theirs/model.safetensors")
        assert names("out/model.safetensors") != sorted(model.state_dict())

    def test_a_model_whose_experts_are_cut_up_when_saved(self):
        config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=3)
        self.assert_whole_model(transformers.MixtralForCausalLM(config))

    def test_another_head_is_named_in_the_config(self):
        kind = AutoModelForSequenceClassification
        loaded = self.assert_whole_model(llama(kind), kind)
        assert loaded.config.architectures == ["LlamaForSequenceClassification"]

    def test_a_compiled_model(self):
        model = llama(tie_word_embeddings=True)
        model.model.layers[0] = compiled(model.model.layers[0])
        with torch.compiler.set_stance("force_eager"):
            self.assert_whole_model(compiled(model))
        assert hasattr(model.model.layers[0], "_orig_mod")

    def test_a_wrapper_gets_no_config(self):
        class Wrapper(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = llama(tie_word_embeddings=True)
                self.config = self.inner.config

            def forward(self, input_ids):
                return self.inner(input_ids)

        trained = train(Wrapper())
        export()
        assert os.listdir("out") == ["model.safetensors"]
        loaded = Wrapper()
        loaded.load_state_dict(load_file("out/model.safetensors"), strict=True)
        assert torch.equal(outputs(loaded), trained)

    def test_a_model_that_its_config_does_not_describe_is_refused(self):
        model = llama()
        model.lm_head = nn.Linear(32, 5)
        self.assert_refused(model, "differs in lm_head.weight")

    def test_an_adapter_has_the_tensors_that_peft_saves(self):
        prompt = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
        for test, config in self.each(
            {
                "LoRA": lora(),
                "DoRA": lora(use_dora=True),
                "a whole module": lora(modules_to_save=["lm_head"]),
                "all layers": lora(target_modules="all-linear", task_type=None),
                "PiSSA": lora(init_lora_weights="pissa"),
                "tokens": lora(trainable_token_indices=[1, 2]),
                "IA3": peft.IA3Config(task_type="CAUSAL_LM"),
                "VeRA": peft.VeraConfig(r=4, target_modules=["q_proj", "v_proj"]),
                "a prompt": peft.PromptTuningConfig(**prompt),
                "a prefix": peft.PrefixTuningConfig(**prompt),
            }
        ):
            with test:
                model = peft.get_peft_model(llama(), config)
                self.assert_adapter(model)
                model.save_pretrained("theirs")
                file = "adapter_model.safetensors"
                assert sorted(os.listdir("out")) == ["adapter_config.json", file]
                assert names(f"out/{file}") == names(f"theirs/{file}")

    def test_what_was_trained_in_the_base_goes_with_the_adapter(self):
        prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        for test, config in self.each({"LoRA": lora(), "a prompt": prompt}):
            with test:
                model = peft.get_peft_model(llama(tie_word_embeddings=True), config)
                model.get_base_model().model.norm.requires_grad_(True)
                model.get_base_model().lm_head.requires_grad_(True)
                self.assert_adapter(model)

    def test_added_tokens_go_with_the_adapter(self):
        base = llama()
        base.resize_token_embeddings(56, mean_resizing=False)
        trained = train(peft.get_peft_model(base, lora()))
        export()
        base = AutoModelForCausalLM.from_pretrained("base")
        base.resize_token_embeddings(56, mean_resizing=False)
        assert torch.equal(outputs(peft.PeftModel.from_pretrained(base, "out")), trained)

    def test_the_active_adapter_is_on_top_and_others_are_in_folders(self):
        model = peft.get_peft_model(llama(), lora(init_lora_weights=False), adapter_name="first")
        first = outputs(model)
        model.add_adapter("second", lora(r=2))
        model.set_adapter("second")
        self.assert_adapter(model)
        assert torch.equal(
            outputs(peft.AutoPeftModelForCausalLM.from_pretrained("out/first")), first
        )

    def test_an_adapter_that_transformers_has_added(self):
        model = llama()
        model.add_adapter(lora())
        self.assert_whole_model(model)

    def test_an_adapter_with_compiled_parts(self):
        def inside():
            model = peft.get_peft_model(llama(), lora())
            layers = model.get_base_model().model.layers
            layers[0] = compiled(layers[0])
            return model

        for test, make in self.each(
            {
                "outside": lambda: compiled(peft.get_peft_model(llama(), lora())),
                "inside": inside,
                "the base": lambda: peft.get_peft_model(compiled(llama()), lora()),
            }
        ):
            with test, torch.compiler.set_stance("force_eager"):
                trained = train(make())
                export()
                loaded = peft.AutoPeftModelForCausalLM.from_pretrained("out")
                assert torch.equal(outputs(loaded), trained)

    def test_an_adapter_that_peft_computes_as_it_saves_is_refused(self):
        config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        self.assert_refused(peft.get_peft_model(llama(), config), "computes prompt_embeddings")


HOME = os.getcwd()
transformers.logging.disable_progress_bar()
unittest.main()
