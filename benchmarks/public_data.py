"""Tiny made-up data sets, in the formats that the public programs read. Each function fills a folder."""

import json
import pickle
import struct

import numpy as np
import torch

WORDS = [f"w{number}" for number in range(200)]


def _sentences(count):
    random = np.random.default_rng(count)
    return [" ".join(random.choice(WORDS, random.integers(5, 40))) for _ in range(count)]


def digits(folder, training=2000):
    """MNIST's files, with noise whose brightness tells the label."""
    (raw := folder / "MNIST" / "raw").mkdir(parents=True)
    random = np.random.default_rng(0)
    for name, count in (("train", training), ("t10k", 200)):
        labels = random.integers(10, size=count, dtype=np.uint8)
        images = random.integers(60, size=(count, 28, 28), dtype=np.uint8) + 20 * labels[:, None, None]
        (raw / f"{name}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, *images.shape) + images.tobytes())
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels.tobytes())


def all_digits(folder):
    digits(folder, training=60_000)


def pictures(folder):
    from PIL import Image

    random = np.random.default_rng(0)
    for part, count in (("train", 64), ("val", 16)):
        for number in range(count):
            (label := folder / part / f"class{number % 8}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(255, size=(48, 64, 3), dtype=np.uint8)).save(label / f"{number}.jpg")


def text(folder):
    for name, count in (("train", 2000), ("valid", 100), ("test", 101)):
        (folder / f"{name}.txt").write_text("\n".join(_sentences(count)))


def tokens(folder):
    for name in ("train", "val"):
        np.random.default_rng(len(name)).integers(64, size=20_000, dtype=np.uint16).tofile(folder / f"{name}.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 64}))


def waves(folder):
    torch.save(np.sin((np.arange(40) + 3 * np.arange(8)[:, None]) / 5), folder / "traindata.pt")


def language_model(folder):
    """An untrained model with its tokenizer, and texts to tune it on."""
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["</s>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="</s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder / "model")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    (folder / "texts").mkdir()
    (folder / "texts" / "train.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in _sentences(400)))
