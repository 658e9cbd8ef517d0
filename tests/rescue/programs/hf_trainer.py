"""A script for Hugging Face's Trainer that knows nothing of sgang."""

import torch
import transformers
import trial
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint
from trial import FOLDER, OPTIONS, STEPS, at


class Phases(TrainerCallback):
    def __init__(self):
        self.evaluations = 0

    def on_step_begin(self, args, state, control, **_):
        at(state.global_step, "loaded")

    def on_pre_optimizer_step(self, args, state, control, **_):
        at(state.global_step, "reduced")

    def on_optimizer_step(self, args, state, control, **_):
        at(state.global_step, "updated")

    def on_step_end(self, args, state, control, **_):
        at(state.global_step - 1, "end")
        if run == OPTIONS.get("faulty_run", 0):
            trial.record("step", state.global_step)

    def on_prediction_step(self, args, state, control, **_):
        at(state.global_step - 1, "evaluating")

    def on_evaluate(self, args, state, control, **_):
        self.evaluations += 1


class Weighted(transformers.Trainer):
    """Its loss depends on a count of its own."""

    batches = 0

    def compute_loss(self, model, inputs, return_outputs=False, **more):
        result = super().compute_loss(model, inputs, return_outputs, **more)
        if not model.training:
            return result
        self.batches += 1
        return result * (1 + self.batches % 3 / 10)


def stream():
    import datasets

    samples = trial.Noisy(tokens=True)
    table = {"input_ids": [samples[n]["input_ids"].tolist() for n in range(len(samples))]}
    data = datasets.Dataset.from_dict(table).to_iterable_dataset(num_shards=2)
    if OPTIONS["stream"] == "shuffled":
        data = data.shuffle(seed=1, buffer_size=8)
    return data.map(lambda row: {"labels": row["input_ids"]})


def make_model():
    config = GPT2Config(vocab_size=50, n_positions=12, n_embd=16, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    if not OPTIONS.get("lora"):
        return GPT2LMHeadModel(config)
    import peft

    base = FOLDER / f"base.{trial.RANK}"
    GPT2LMHeadModel(config).save_pretrained(base)
    lora = peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM", fan_in_fan_out=True)
    return peft.get_peft_model(GPT2LMHeadModel.from_pretrained(base), lora)


# Older releases load their checkpoints to "cpu:0", which PyTorch does not know.
torch.serialization.register_package(
    99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
)
weights, logs, counts = {}, [], []
for run in range(OPTIONS.get("runs", 1)):
    transformers.set_seed(1 + run)
    model, phases, out = make_model(), Phases(), FOLDER / f"out{run}"
    arguments = TrainingArguments(
        out,
        use_cpu=True,
        ddp_backend="gloo" if trial.RANKS > 1 else None,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=OPTIONS.get("accumulate", 2),
        learning_rate=OPTIONS.get("lr", 0.01),
        dataloader_num_workers=OPTIONS.get("workers", 0),
        eval_strategy="steps",
        eval_steps=3,
        logging_steps=4,
        save_steps=OPTIONS.get("goes_on_from") or OPTIONS.get("save_steps", 25),
        save_total_limit=3,
        disable_tqdm=True,
        report_to=[],
        deepspeed=OPTIONS.get("deepspeed"),
    )
    data = stream() if OPTIONS.get("stream") else trial.Noisy(tokens=True)
    trainer = Weighted(
        model, arguments, train_dataset=data, eval_dataset=trial.Noisy(4, True), callbacks=[phases]
    )
    if run != OPTIONS.get("faulty_run", 0):
        faults, OPTIONS["faults"] = OPTIONS.get("faults"), []
    trial.hook_phases(model, lambda trainer=trainer: trainer.state.global_step)
    trial.resuming()
    named = get_last_checkpoint(out) if OPTIONS.get("resumes") and out.is_dir() else None
    if "goes_on_from" in OPTIONS and run == 1:
        named = str(FOLDER / f"out0/checkpoint-{OPTIONS['goes_on_from']}")
    result = trainer.train(resume_from_checkpoint=named)
    if run != OPTIONS.get("faulty_run", 0):
        OPTIONS["faults"] = faults or []
    weights |= {f"{run}.{name}": each for name, each in model.state_dict().items()}
    history = trainer.state.log_history
    logs += [[entry["step"], entry.get("loss"), entry.get("eval_loss")] for entry in history]
    counts += [phases.evaluations, trainer.batches, result.training_loss]
at(STEPS, "after")
trial.report(
    weights, release=transformers.__version__, logs=logs, counts=counts, draw=torch.rand(1).item()
)
trial.leave()
