#!/usr/bin/env python3
"""Fine-tunes a classifier with the Trainer of `transformers`, in bf16. See race_classifier.py."""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

import transformers

# It builds its classes at run time, where a type checker cannot follow.
tf: Any = transformers


def metrics_writer(path: Path) -> Any:
    """A line for each step, with the loss that was last logged, so that no step waits for it."""

    def on_step_end(_args: Any, state: Any, _control: Any, **_: Any) -> None:
        loss = state.log_history[-1]["loss"] if state.log_history else float("nan")
        with path.open("a") as file:
            print(json.dumps({"step": state.global_step, "loss": float(loss)}), file=file)

    callback = tf.TrainerCallback()
    callback.on_step_end = on_step_end
    return callback


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["--model", "--data", "--out", "--label-column"]:
        parser.add_argument(name, required=True)
    for name in ["--epochs", "--batch"]:
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--compile", metavar="MODE", help="default, or reduce-overhead for graphs")
    parser.add_argument("--group-by-length", action="store_true")
    parser.add_argument("--one-shape", action="store_true", help="pad all rows to the longest")
    return parser.parse_args()


def main() -> None:
    args = parse_flags()
    with Path(args.data).open(newline="", encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    labels = sorted({row[args.label_column] for row in table})
    tokenizer = tf.AutoTokenizer.from_pretrained(args.model)
    encoded = tokenizer([row["text"] for row in table], padding=args.one_shape)
    rows = [
        {"input_ids": ids, "attention_mask": mask, "label": labels.index(row[args.label_column])}
        for row, ids, mask in zip(table, encoded.input_ids, encoded.attention_mask, strict=True)
    ]
    settings = tf.TrainingArguments(
        output_dir=args.out,
        per_device_train_batch_size=args.batch,
        num_train_epochs=args.epochs,
        learning_rate=5e-5,
        lr_scheduler_type="cosine",
        warmup_steps=0.05,
        weight_decay=0.01,
        bf16=True,
        optim="adamw_torch_fused",
        torch_compile_mode=args.compile,
        train_sampling_strategy="group_by_length" if args.group_by_length else "random",
        # A short batch would be a second shape to compile.
        dataloader_drop_last=args.one_shape,
        dataloader_num_workers=2,
        logging_steps=50,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = tf.Trainer(
        tf.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(labels)),
        settings,
        train_dataset=rows,
        processing_class=tokenizer,
        callbacks=[metrics_writer(Path(args.out) / "metrics.jsonl")],
    )
    trainer.train()
    trainer.save_model(args.out)


if __name__ == "__main__":
    main()
