import json
import os

import pytest

import rushlight

os.environ["HF_HUB_OFFLINE"] = "1"
# Mesa complains on every start if this is unset.
os.environ.setdefault("XDG_RUNTIME_DIR", os.devnull)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a random Llama whose tokens are bytes."""
    folder = tmp_path_factory.mktemp("tiny")
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, shown), *map(chr, range(256, 512 - len(shown))), "he", "</s>"]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {token: id for id, token in enumerate(tokens)}
    files = {
        "config.json": {
            "model_type": "llama",
            "vocab_size": len(tokens),
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "eos_token_id": len(tokens) - 1,
        },
        "tokenizer.json": {
            "version": "1.0",
            "model": {"type": "BPE", "vocab": vocabulary, "merges": ["h e"]},
            "pre_tokenizer": step,
            "decoder": step,
        },
        "tokenizer_config.json": {"eos_token": "</s>"},
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    flags = {"from_scratch": True, "steps": 1, "no_sample": True, "device": "cpu"}
    run = rushlight.train(folder, [{"text": "a b c"}], folder / "run", val_fraction=0, **flags)
    return run.folder / "model"
