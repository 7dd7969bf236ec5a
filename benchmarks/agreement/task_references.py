"""What other tools make of the tasks in check_tasks.py: losses, predictions and measures."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor, nn

import common
from task_cases import Row, auto_class, tf

# Imported by name, so that the type checker does not need them installed.
st: Any = importlib.import_module("sentence_transformers")
st_losses: Any = importlib.import_module("sentence_transformers.sentence_transformer.losses")
st_modules: Any = importlib.import_module("sentence_transformers.sentence_transformer.modules")
metrics: Any = importlib.import_module("sklearn.metrics")
seqeval: Any = importlib.import_module("seqeval.metrics")
stats: Any = importlib.import_module("scipy.stats")

SCALE = 20.0
COSINE_ROUNDING = 1e-6


def load_strictly(task: str, folder: str | Path) -> tuple[Any, list[str]]:
    """The model in `transformers`, and the weights that it lacks or has no use for."""
    model, found = auto_class(task).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    kinds = ["missing", "unexpected", "mismatched"]
    return model, [f"{kind} {key}" for kind in kinds for key in sorted(found[f"{kind}_keys"])]


class Labeller:
    """A model of `transformers` with a head of labels, on padded batches and with its own loss."""

    def __init__(self, task: str, folder: str | Path, merged: Path | None = None) -> None:
        """An adapter's `folder` takes the labels of the `merged` model, as `peft` stores none."""
        self.task, self.tokenizer = task, tf.AutoTokenizer.from_pretrained(folder)
        config = tf.AutoConfig.from_pretrained(merged or folder)
        if merged:
            base = peft.PeftConfig.from_pretrained(str(folder)).base_model_name_or_path
            head = {it: getattr(config, it) for it in ["id2label", "problem_type", "pad_token_id"]}
            model = auto_class(task).from_pretrained(base, dtype=torch.float32, **head)
            self.model: Any = peft.PeftModel.from_pretrained(model, folder).eval()
        else:
            self.model = auto_class(task).from_pretrained(folder, dtype=torch.float32).eval()
        self.names: list[str] = [config.id2label[it] for it in range(config.num_labels)]

    def pad_with_end(self) -> None:
        """What a user does before training a decoder that has no padding."""
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
            self.model.config.pad_token_id = self.tokenizer.eos_token_id

    def encode(self, rows: list[Row]) -> tuple[Any, Tensor]:
        """The inputs, and whether each token is the first piece of a word."""
        names = [name for name in ["tokens", "text", "text_pair"] if name in rows[0]]
        columns = [[row[name] for row in rows] for name in names]
        inputs = self.tokenizer(
            *columns, is_split_into_words=self.task == "tag", padding=True, return_tensors="pt"
        )
        firsts = [
            [word is not None and words.index(word) == at for at, word in enumerate(words)]
            for words in map(inputs.word_ids, range(len(rows)))
        ]
        return inputs, torch.tensor(firsts)

    def loss(self, rows: list[Row]) -> Tensor:
        inputs, firsts = self.encode(rows)
        if self.task == "tag":
            labels = torch.full(firsts.shape, common.IGNORED)
            tags = [self.names.index(tag) for row in rows for tag in row["ner_tags"]]
            labels[firsts] = torch.tensor(tags)
        elif self.task == "classify":
            labels = torch.tensor([self.names.index(row["label"]) for row in rows])
        elif self.task == "regress":
            labels = torch.tensor([row["label"] for row in rows])
        else:
            labels = torch.tensor(applying(rows, self.names)).float()
        loss: Tensor = self.model(**inputs, labels=labels).loss
        return loss

    @torch.no_grad()
    def difference(self, rows: list[Row], found: list[Row]) -> float:
        """The largest from what `predict --top-k` printed. Another label counts as 1."""
        inputs, firsts = self.encode(rows)
        differences = []
        for logits, first, line in zip(self.model(**inputs).logits, firsts, found, strict=True):
            if self.task == "tag":
                tags = [self.names[tag] for tag in logits[first].argmax(1)]
                differences.append(float(tags != line["tags"]))
            elif self.task == "regress":
                differences.append(abs(logits.item() - line["value"]))
            else:
                is_single = self.task == "classify"
                scores = logits.softmax(0) if is_single else logits.sigmoid()
                chances = dict(zip(self.names, scores.tolist(), strict=True))
                top = {it["label"]: it["score"] for it in line["top"]}
                differences += [abs(top[name] - chances[name]) for name in self.names]
                if is_single:
                    differences.append(float(line["label"] != self.names[logits.argmax()]))
                    differences.append(abs(line["score"] - scores.max().item()))
                else:
                    likely = [name for name in self.names if chances[name] > 0.5]
                    differences.append(float(line["labels"] != likely))
        return float(np.max(differences))


class Embedder:
    """A model of `sentence-transformers`, which reads an adapter's folder through `peft`."""

    def __init__(self, folder: str | Path) -> None:
        self.model = st.SentenceTransformer(str(folder), device="cpu").eval()

    def loss(self, rows: list[Row]) -> Tensor:
        columns = [[row[name] for row in rows] for name in rows[0]]
        features = [self.model.preprocess(column) for column in columns]
        anchors, *others = columns
        candidates = [text for column in others for text in column]
        if len({*anchors, *candidates}) == len(anchors + candidates):
            loss: Tensor = st_losses.MultipleNegativesRankingLoss(self.model)(features, None)
            return loss
        # That library leaves repeats to its sampler.
        vectors = [self.model(it)["sentence_embedding"] for it in features]
        scores = SCALE * st.util.cos_sim(vectors[0], torch.cat(vectors[1:]))
        excluded = torch.tensor([[it in friends(a, rows) for it in candidates] for a in anchors])
        scores = scores.masked_fill(excluded.fill_diagonal_(False), -torch.inf)
        return nn.functional.cross_entropy(scores, torch.arange(len(rows)))

    def difference(self, rows: list[Row], found: list[Row]) -> float:
        expected = self.model.encode([row["text"] for row in rows])
        return float(np.abs(expected - np.array([line["embedding"] for line in found])).max())


def add_pooling(folder: Path, pooling: str) -> None:
    """Makes a bare model's folder one of `sentence-transformers`."""
    backbone = st_modules.Transformer(str(folder))
    modules = [backbone, st_modules.Pooling(backbone.get_embedding_dimension(), pooling or "mean")]
    modules += [] if pooling else [st_modules.Normalize()]
    st.SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)


def friends(anchor: str, rows: list[Row]) -> set[str]:
    """The texts that are no negatives of `anchor`."""
    return {anchor, *(row["positive"] for row in rows if row["anchor"] == anchor)}


def applying(rows: list[Row], names: list[str]) -> list[list[bool]]:
    return [[name in row["labels"] for name in names] for row in rows]


def train(
    model: nn.Module, loss_of: Callable[[list[Row]], Tensor], steps: list[list[Row]], flags: Row
) -> list[float]:
    """Each step's loss. The model stays in its mode for evaluation, which has no dropout."""
    optimizer = common.adamw(model.parameters(), flags["lr"], flags["weight_decay"])
    schedule = tf.get_scheduler(flags["schedule"], optimizer, flags["warmup"], len(steps))
    losses = []
    for rows in steps:
        loss = loss_of(rows)
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), flags["clip"])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def measures(task: str, rows: list[Row], found: list[Row], names: list[str]) -> tuple[Row, Row]:
    """The measures of the `found` predictions, and the report with each label's figures."""
    zero: Row = {"zero_division": 0}
    if task == "tag":
        tags = [row["ner_tags"] for row in rows], [line["tags"] for line in found]
        scores = {
            name: getattr(seqeval, f"{name}_score")(*tags, **zero)
            for name in ["f1", "precision", "recall"]
        }
        report = seqeval.classification_report(*tags, output_dict=True, **zero)
        return scores | {"accuracy": seqeval.accuracy_score(*tags)}, report
    if task == "regress":
        values = [row["label"] for row in rows], [line["value"] for line in found]
        spearman = stats.spearmanr(*values).statistic
        return {"mse": metrics.mean_squared_error(*values), "spearman": spearman}, {}
    labels: tuple[list[Any], list[Any]]
    if task == "classify":
        labels = [row["label"] for row in rows], [line["label"] for line in found]
        scores = {"accuracy": metrics.accuracy_score(*labels)}
        report = metrics.classification_report(*labels, output_dict=True, **zero)
    else:
        labels = applying(rows, names), applying(found, names)
        scores = {"micro_f1": metrics.f1_score(*labels, average="micro", **zero)}
        report = metrics.classification_report(
            *labels, target_names=names, output_dict=True, **zero
        )
    return scores | {"macro_f1": metrics.f1_score(*labels, average="macro", **zero)}, report


def cosines(rows: list[Row], vectors: dict[str, list[float]]) -> list[Any]:
    """Each anchor's with its positive, and then with its distinct negatives among all `rows`."""
    directions = {text: np.array(it) / np.linalg.norm(it) for text, it in vectors.items()}
    candidates = {text for row in rows for name, text in row.items() if name != "anchor"}
    found = []
    for row in rows:
        texts = [row["positive"], *(candidates - friends(row["anchor"], rows))]
        found.append(np.array([directions[text] for text in texts]) @ directions[row["anchor"]])
    return found


def without_near_ties(rows: list[Row], vectors: dict[str, list[float]]) -> list[Row]:
    """Leaves out the rows whose rank depends on how f32 rounds."""
    gaps = [np.abs(it[1:] - it[0]).min() for it in cosines(rows, vectors)]
    clear = [row for row, gap in zip(rows, gaps, strict=True) if gap > COSINE_ROUNDING]
    return rows if clear == rows else without_near_ties(clear, vectors)


def ranking_measures(rows: list[Row], vectors: dict[str, list[float]]) -> Row:
    scores = [SCALE * it for it in cosines(rows, vectors)]
    ranks = np.array([stats.rankdata(-it, "max")[0] for it in scores])
    loss = np.mean([np.logaddexp.reduce(it) - it[0] for it in scores])
    return {"mrr": np.mean(1 / ranks), "recall_at_1": np.mean(ranks == 1), "loss": loss}
