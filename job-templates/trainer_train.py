"""Fine-tunes a language model with Hugging Face's Trainer. Nothing here is particular to sgang."""

import argparse
from pathlib import Path

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    arguments = transformers.TrainingArguments(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        logging_steps=10,
        use_cpu=not torch.cuda.is_available(),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = torch.tensor(tokenizer(options.text.read_text(), verbose=False)["input_ids"])
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)]
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=samples, processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
