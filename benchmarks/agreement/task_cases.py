"""The tiny models, their tokenizers and the rows that check_tasks.py tries."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import tokenizers
import torch
import transformers

from model_cases import DECODERS, ENCODERS, SIZES

# It builds its classes at run time, where a type checker cannot follow.
tf: Any = transformers

Row = dict[str, Any]

COLOURS = ["blue", "green", "red"]
TAGS = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
LABELS = {"classify": COLOURS, "multi-label": COLOURS, "regress": ["LABEL_0"], "tag": TAGS}
PROBLEMS = {"multi-label": "multi_label_classification", "regress": "regression"}
WORDS = ["a", "the", "rush", "burns", "in", "thin", "tallow", "on", "iron", "then", "dims"]
NAMES = {"LOC": ["kent", "york", "fen"], "PER": ["ann", "gilbert", "jo"]}
MERGES = [("t", "h"), ("i", "n"), ("th", "e"), ("o", "n"), ("r", "e"), ("e", "n")]

FAMILIES: dict[str, dict[str, Any]] = {
    "bert": ENCODERS["bert"],
    "roberta": ENCODERS["roberta"],
    "distilbert": ENCODERS["distilbert"],
    "xlm-roberta": ENCODERS["roberta"] | {"model_type": "xlm-roberta"},
    "mpnet": SIZES | {"model_type": "mpnet"},
    "modernbert": SIZES
    | {
        "model_type": "modernbert",
        "num_hidden_layers": 3,
        "global_attn_every_n_layers": 2,
        "local_attention": 8,
        "classifier_pooling": "mean",
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "llama": DECODERS["llama"],
    "qwen3": DECODERS["qwen3"],
    "gpt2": DECODERS["gpt2"],
}
BIDIRECTIONAL = [name for name in FAMILIES if name not in DECODERS]


@dataclass(frozen=True)
class Case:
    family: str
    task: str
    # "pairs", "triplets", "conll" or "long".
    form: str = ""
    # "bare" and "pretrained" lack the task's head; the second has a language model's.
    start: str = "headed"
    accumulate: int = 1
    lora: bool = False
    # For an embedder, in place of the mean with normalisation.
    pooling: str = ""

    def __str__(self) -> str:
        start = self.start != "headed" and self.start
        accumulate = self.accumulate > 1 and "accumulate"
        notes = [self.form, start, accumulate, self.lora and "lora", self.pooling]
        return "/".join([self.task, self.family, *(note for note in notes if note)])


CASES = [
    *(Case(family, "classify") for family in FAMILIES),
    *(Case(family, "classify", "pairs") for family in FAMILIES),
    *(Case(family, "classify", "long") for family in ["mpnet", "modernbert"]),
    *(Case(family, "regress") for family in ["bert", "distilbert", "modernbert", "qwen3"]),
    *(Case(family, "regress", "pairs") for family in ["bert", "xlm-roberta", "mpnet"]),
    *(Case(family, "multi-label") for family in ["bert", "roberta", "modernbert", "llama"]),
    *(Case(family, "tag") for family in BIDIRECTIONAL),
    *(Case(family, "tag", "conll") for family in ["bert", "roberta"]),
    Case("bert", "tag", accumulate=2),
    *(Case(family, "embed", "pairs") for family in BIDIRECTIONAL),
    *(Case(family, "embed", "triplets") for family in ["bert", "modernbert"]),
    Case("mpnet", "embed", "pairs", accumulate=2),
    Case("bert", "embed", "triplets", accumulate=2),
    Case("roberta", "embed", "pairs", pooling="cls"),
    Case("qwen3", "embed", "pairs", pooling="lasttoken"),
    *(Case(family, "classify", start="pretrained") for family in FAMILIES),
    *(Case(family, "classify", start="bare") for family in ["bert", "mpnet", "modernbert", "gpt2"]),
    *(Case(family, "tag", start="pretrained") for family in BIDIRECTIONAL),
    *(Case(family, "embed", "pairs", "pretrained") for family in BIDIRECTIONAL),
    Case("bert", "tag", start="bare"),
    Case("bert", "embed", "pairs", "bare"),
    Case("roberta", "regress", "pairs", "bare"),
    Case("distilbert", "multi-label", start="bare"),
    *(Case(family, "tag", lora=True) for family in ["bert", "xlm-roberta", "modernbert"]),
    *(Case(family, "classify", lora=True) for family in ["mpnet", "modernbert", "llama", "gpt2"]),
    *(Case(family, "embed", "pairs", lora=True) for family in ["bert", "mpnet", "modernbert"]),
    Case("bert", "regress", "pairs", lora=True),
    Case("distilbert", "multi-label", lora=True),
    Case("bert", "regress", start="pretrained", lora=True),
    Case("roberta", "tag", start="pretrained", lora=True),
    Case("roberta", "multi-label", start="pretrained", lora=True),
    Case("modernbert", "classify", start="pretrained", lora=True),
    Case("modernbert", "tag", start="bare", lora=True),
    Case("qwen3", "classify", start="pretrained", lora=True),
    Case("distilbert", "embed", "pairs", "pretrained", lora=True),
]

SENTENCES = [
    "Gilbert White described rushlights in Selborne, a village of Hampshire.",
    "Angela Merkel met Wojciech Szczęsny of Juventus at the United Nations in New York.",
    "Nothing here has a name.",
    "Où est la carte de São Paulo? 蝋燭 cost 12,345 euros at Volkswagen.",
]


def tiny_tokenizer(family: str, adds_space: bool) -> Any:
    """The family's own class, with so few pieces that most words take several."""

    def numbered(*pieces: str) -> dict[str, int]:
        return {piece: id for id, piece in enumerate(pieces)}

    merged = ["".join(pair) for pair in MERGES]
    pieces, specials = [*ascii_lowercase, *merged], ["<s>", "<pad>", "</s>", "<unk>"]
    word_pieces = [*pieces, *(f"##{piece}" for piece in pieces)]
    if family in ["bert", "distilbert"]:
        kind = tf.BertTokenizer if family == "bert" else tf.DistilBertTokenizer
        return kind(numbered("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *word_pieces))
    if family == "mpnet":
        return tf.MPNetTokenizer(numbered(*specials, "[UNK]", "<mask>", *word_pieces))
    if family == "xlm-roberta":
        unigrams = [*specials, "▁", *pieces, *(f"▁{piece}" for piece in pieces), "<mask>"]
        return tf.XLMRobertaTokenizer([(it, -1 - id / 100) for id, it in enumerate(unigrams)])
    if family == "llama":
        vocabulary = numbered("<unk>", "<s>", "</s>", "▁", *pieces)
        return tf.LlamaTokenizer(vocabulary, MERGES, add_bos_token=True)
    merges = MERGES + [("Ġ", piece) for piece in pieces]
    byte_pieces = ["Ġ", *pieces, *(f"Ġ{piece}" for piece in pieces)]
    if family in ["gpt2", "qwen3"]:
        kind = tf.GPT2Tokenizer if family == "gpt2" else tf.Qwen2Tokenizer
        return kind(numbered("<|endoftext|>", *byte_pieces), merges)
    vocabulary = numbered(*specials, "<mask>", *byte_pieces)
    if family == "roberta":
        return tf.RobertaTokenizer(vocabulary, merges, add_prefix_space=adds_space)
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    roles = dict(zip(["cls_token", "pad_token", "sep_token", "unk_token"], specials, strict=True))
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, add_prefix_space=adds_space, **roles)


def auto_class(task: str) -> Any:
    others = {"tag": tf.AutoModelForTokenClassification, "embed": tf.AutoModel}
    return others.get(task, tf.AutoModelForSequenceClassification)


def save_tiny(case: Case, folder: Path) -> None:
    """Saves a random model, with its norms and biases moved off their starting values."""
    is_headed = case.start == "headed"
    tokenizer = tiny_tokenizer(case.family, adds_space=is_headed and case.task == "tag")
    tokenizer.save_pretrained(folder)
    settings = {key: value for key, value in FAMILIES[case.family].items() if key != "id2label"}
    settings |= {"vocab_size": len(tokenizer), "max_position_embeddings": 160}
    settings |= {f"{it}_token_id": getattr(tokenizer, f"{it}_token_id") for it in ["bos", "eos"]}
    settings["pad_token_id"] = tokenizer.pad_token_id
    if is_headed and case.task in LABELS:
        settings["id2label"] = dict(enumerate(LABELS[case.task]))
        settings["problem_type"] = PROBLEMS.get(case.task)
    language = tf.AutoModelForCausalLM if case.family in DECODERS else tf.AutoModelForMaskedLM
    auto = {"bare": tf.AutoModel, "pretrained": language}.get(case.start, auto_class(case.task))
    torch.manual_seed(0)
    model = auto.from_config(tf.AutoConfig.for_model(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def tagged_row(draw: random.Random) -> Row:
    tagged = []
    for kind in draw.choices(["", "", *NAMES], k=draw.randint(1, 6)):
        words = draw.sample(NAMES.get(kind, WORDS), draw.randint(1, 2))
        tags = [f"B-{kind}", f"I-{kind}"] if kind else ["O", "O"]
        tagged += list(zip(words, tags, strict=False))
    return {"tokens": [word for word, _ in tagged], "ner_tags": [tag for _, tag in tagged]}


def make_rows(case: Case, count: int, seed: int) -> list[Row]:
    """Rows of uneven length, whose answers can be learned from their words."""
    # Long rows reach MPNet's last bucket of distances, which starts at 91 tokens.
    draw, most_words = random.Random(seed), 40 if case.form == "long" else 8

    def text(*words: str) -> str:
        all_words = [*words, *draw.choices(WORDS, k=draw.randint(2, most_words))]
        return " ".join(draw.sample(all_words, len(all_words)))

    def row() -> Row:
        colours = draw.sample(COLOURS, 1 if case.task == "classify" else draw.randint(0, 3))
        if case.task == "tag":
            return tagged_row(draw)
        if case.task == "embed":
            negative = {"negative": text()} if case.form == "triplets" else {}
            return {"anchor": text(*colours), "positive": text(*colours)} | negative
        texts = {"text": text(*colours)} | ({"text_pair": text()} if case.form == "pairs" else {})
        if case.task == "multi-label":
            return texts | {"labels": colours}
        return texts | {"label": colours[0] if case.task == "classify" else len(colours) / 2}

    rows = [row() for _ in range(count)]
    # Equal rows tie in ranks. The other repeats lie in both halves of a step of eight.
    rows[3] = rows[2]
    if case.task == "embed":
        rows[5]["positive"], rows[6]["anchor"] = rows[0]["positive"], rows[1]["anchor"]
        rows[7]["negative" if case.form == "triplets" else "positive"] = rows[0]["anchor"]
    return rows


def write_rows(path: Path, rows: list[Row]) -> Path:
    def conll(row: Row) -> str:
        return "".join(map("{} X {}\n".format, row["tokens"], row["ner_tags"]))

    lines = map(conll if path.suffix == ".conll" else json.dumps, rows)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path
