#!/usr/bin/env python3
"""Checks DPO, KTO, distillation and GRPO against TRL's trainers, in f32 on tiny random models.

check_trl.py target/release/rushlight

Both tools take the same rows, and for GRPO the same answers. Each step's loss and gradient norm
are compared, and so is AdamW's first moment, which is a weighted sum of all steps' gradients.
"""

import argparse
import importlib
import itertools
import json
import os
import random
import shlex
import string
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

os.environ.update(TRL_EXPERIMENTAL_SILENCE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
datasets, gkd, peft, tf, tokenizers, trl = (
    importlib.import_module(name)
    for name in ["datasets", "trl.experimental.gkd", "peft", "transformers", "tokenizers", "trl"]
)

TOLERANCE = 1e-3
STEPS, BATCH, LR = 6, 4, 3e-3
GENERATIONS, MAX_TOKENS = 4, 24
LETTERS = string.ascii_lowercase + " "
END, MARKS = "<end>", ["<user>", "<assistant>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# Some groups, and all of the third step, have one reward. It also keeps the answers for TRL.
GRADER = """
import json, sys
with open(sys.argv[1], "w") as kept:
    for line in sys.stdin:
        asked = json.loads(line)
        grade = asked["row"]["weight_of_a"] * asked["completion"].count("a") + 0.5
        print(json.dumps([asked["completion"], grade]), file=kept, flush=True)
        print(grade, flush=True)
"""

Row = dict[str, Any]


@dataclass
class Case:
    binary: Path
    work: Path
    model: Path
    is_adapter: bool
    flags: list[str]

    def train(self, rows: list[Row], *flags: object) -> tuple[list[Row], dict[str, torch.Tensor]]:
        """Rushlight's metrics, and the tensors of its last checkpoint."""
        data, out = self.work / "rows.jsonl", Path(tempfile.mkdtemp(dir=self.work))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        fixed = (
            f"--steps {STEPS} --batch {BATCH} --lr {LR} --schedule constant --warmup 0 --clip 1 "
            "--weight-decay 0 --no-shuffle --val-fraction 0 --no-sample --dtype f32"
        )
        words = [self.binary, "train", "--model", self.model, "--data", data, "--out", out]
        words += [*fixed.split(), *(["--lora", "4"] if self.is_adapter else []), *self.flags]
        command = list(map(str, [*words, *flags]))
        ran = subprocess.run(command, capture_output=True, text=True, check=False)
        if ran.returncode:
            sys.exit(ran.stderr)
        lines = (out / "metrics.jsonl").read_text().splitlines()
        return list(map(json.loads, lines)), load_file(max((out / "checkpoints").glob("step-*")))

    def load(self) -> Any:
        if self.is_adapter:
            return peft.AutoPeftModelForCausalLM.from_pretrained(self.model, is_trainable=True)
        return tf.AutoModelForCausalLM.from_pretrained(self.model)

    def settings(self) -> Row:
        return {
            "output_dir": str(self.work / "trl"),
            "max_steps": STEPS,
            "per_device_train_batch_size": BATCH,
            "learning_rate": LR,
            "lr_scheduler_type": "constant",
            "train_sampling_strategy": "sequential",
            "logging_steps": 1,
            "bf16": False,
            "use_cpu": True,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }


def tokenizer() -> Any:
    """Each letter is a token, so an answer's text tells its ids."""
    vocabulary = {token: id for id, token in enumerate([END, *MARKS, *LETTERS])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.decoder = tokenizers.decoders.Fuse()
    inner.add_special_tokens([END, *MARKS])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=END, pad_token=END, chat_template=TEMPLATE
    )


def save_llama(folder: Path, width: int) -> Path:
    config = tf.LlamaConfig(
        vocab_size=len(tokenizer()),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=0,
    )
    tf.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_adapter(base: Path, folder: Path, is_new: bool) -> Path:
    lora = peft.LoraConfig(
        r=4,
        lora_alpha=8,
        target_modules="all-linear",
        init_lora_weights=is_new,
        task_type="CAUSAL_LM",
    )
    peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(folder)
    return folder


def turn(role: str, letters: str = LETTERS) -> Row:
    text = "".join(random.choices(letters, k=random.randint(3, 30)))
    return {"role": role, "content": text.strip() or "x"}


def prompt() -> list[Row]:
    return [*random.choice([[], [turn("user"), turn("assistant")]]), turn("user")]


def rows_of(make: Callable[[int], Row]) -> list[Row]:
    """Half as many as the steps take, so that a second epoch has them again."""
    return [make(number) for number in range(STEPS * BATCH // 2)]


def trainer_of(kind: Any, case: Case, rows: list[Row], args: Any, **more: Any) -> Any:
    data = datasets.Dataset.from_list(rows)
    return kind(case.load(), args=args, train_dataset=data, processing_class=tokenizer(), **more)


def dpo(case: Case) -> tuple[Any, Any, dict[str, str]]:
    rows = rows_of(
        lambda _: {
            "prompt": prompt(),
            "chosen": [turn("assistant")],
            "rejected": [turn("assistant")],
        }
    )
    trainer = trainer_of(trl.DPOTrainer, case, rows, trl.DPOConfig(**case.settings()))
    return case.train(rows), trainer, {"margin": "rewards/margins"}


def kto(case: Case) -> tuple[Any, Any, dict[str, str]]:
    def row(number: int) -> Row:
        # Good answers are alike, so that they gain after other prompts too and the KL term counts.
        is_good = number % 4 > 0
        answer = turn("assistant", "ab" if is_good else LETTERS)
        return {"prompt": prompt(), "completion": [answer], "label": is_good}

    trainer = trainer_of(trl.KTOTrainer, case, rows_of(row), trl.KTOConfig(**case.settings()))
    # TRL has shuffled them once.
    rows = trainer.train_dataset.select_columns(["prompt", "completion", "label"]).to_list()
    return case.train(rows), trainer, {"kl": "kl"}


def distill(case: Case) -> tuple[Any, Any, dict[str, str]]:
    rows = rows_of(lambda _: {"messages": [turn("user"), turn("assistant")]})
    teacher = save_llama(case.work / "teacher", 48)
    args = gkd.GKDConfig(lmbda=0.0, beta=0.0, temperature=1.0, **case.settings())
    loaded = tf.AutoModelForCausalLM.from_pretrained(teacher)
    trainer = trainer_of(gkd.GKDTrainer, case, rows, args, teacher_model=loaded)
    return case.train(rows, "--teacher", teacher), trainer, {}


def grpo(case: Case, beta: float, temperature: float) -> tuple[Any, Any, dict[str, str]]:
    rows = rows_of(lambda row: {"prompt": prompt(), "weight_of_a": 0 if row >= 8 else row % 3})
    kept, coder = case.work / "answers.jsonl", tokenizer()
    ours = case.train(
        rows,
        *["--task", "grpo", "--generations", GENERATIONS, "--max-tokens", MAX_TOKENS],
        *["--beta", beta, "--temperature", temperature],
        *["--grader-command", shlex.join([sys.executable, "-c", GRADER, str(kept)])],
    )
    graded = map(json.loads, kept.read_text().splitlines())

    def replay(prompts: list[Any], _trainer: Any) -> Row:
        texts, grades = zip(*itertools.islice(graded, len(prompts)), strict=True)
        asked = coder.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        answers = [coder(text + END)["input_ids"][:MAX_TOKENS] for text in texts]
        return {
            "prompt_ids": asked,
            "completion_ids": answers,
            "logprobs": None,
            "grade": [*grades],
        }

    def reward(grade: list[float], **_: Any) -> list[float]:
        return grade

    args = trl.GRPOConfig(
        **case.settings() | {"per_device_train_batch_size": BATCH * GENERATIONS},
        num_generations=GENERATIONS,
        max_completion_length=MAX_TOKENS,
        beta=beta,
        temperature=temperature,
        shuffle_dataset=False,
    )
    trainer = trainer_of(
        trl.GRPOTrainer, case, rows, args, reward_funcs=reward, rollout_func=replay
    )
    names = {
        "reward": "reward",
        "reward_std": "reward_std",
        "equal_groups": "frac_reward_zero_std",
        "answer_tokens": "completions/mean_length",
        "cut_off": "completions/clipped_ratio",
    }
    return ours, trainer, names | ({"kl": "kl"} if beta else {})


def errors(ours: Any, trainer: Any, names: dict[str, str]) -> dict[str, float]:
    """The largest of each kind, relative to the largest value of that kind."""
    metrics, checkpoint = ours
    trainer.remove_callback(tf.PrinterCallback)
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    pairs = {
        own: torch.tensor([[a[own], b[theirs]] for a, b in zip(metrics, logs, strict=True)]).T
        for own, theirs in ({"loss": "loss", "grad_norm": "grad_norm"} | names).items()
    }
    found = {name: relative(own, theirs) for name, (own, theirs) in pairs.items()}
    moments = []
    for name, parameter in trainer.model.named_parameters():
        if parameter.requires_grad:
            name = name.removeprefix("base_model.model.").replace(".default", "")
            theirs = trainer.optimizer.state[parameter]["exp_avg"]
            moments.append(relative(checkpoint[f"optimizer.{name}.exp_avg"], theirs))
    return found | {"gradients": max(moments)}


def relative(own: torch.Tensor, theirs: torch.Tensor) -> float:
    """Not a number if TRL's values are all 0, since those would show nothing."""
    return float((own - theirs).abs().max() / theirs.abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--device", default="cpu", help="Rushlight's, such as cpu,cpu")
    args = parser.parse_args()
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    tasks: dict[str, Callable[[Case], tuple[Any, Any, dict[str, str]]]] = {
        "dpo": dpo,
        "kto": kto,
        "distill": distill,
        "grpo": lambda case: grpo(case, 0.0, 1.0),
        "grpo, beta 0.2, temperature 0.7": lambda case: grpo(case, 0.2, 0.7),
    }
    torch.manual_seed(0)
    random.seed(0)
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        base = save_llama(work / "base", 32)
        starts = {
            "all weights": base,
            "a new adapter": save_adapter(base, work / "new", True),
            "a trained adapter": save_adapter(base, work / "trained", False),
        }
        for (task, run), (start, model) in itertools.product(tasks.items(), starts.items()):
            case = Case(args.binary, work, model, model != base, ["--device", args.device])
            found = errors(*run(case))
            passes = all(error <= TOLERANCE for error in found.values())
            has_failed |= not passes
            shown = ", ".join(f"{name} {error:.1e}" for name, error in found.items())
            print(f"{'ok' if passes else 'FAILED'}  {task}, {start}: {shown}", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
