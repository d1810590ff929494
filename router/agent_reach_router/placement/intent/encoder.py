"""A sentence-embedding model, run by ONNX Runtime on one thread."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from numpy.typing import NDArray
from tokenizers import Tokenizer, Truncation

Vectors = NDArray[np.floating]

_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
_MAX_TOKENS = 128
# A vocabulary with fewer tokens in a script has only its letters, to spell out foreign names.
_TOKENS_PER_SCRIPT = 600
_POOLING_FILE = "1_Pooling/config.json"
# By the names of sentence-transformers, in its newer and older spellings.
_POOLINGS: dict[tuple[str, ...], Callable[[Vectors], Vectors]] = {
    ("mean", "mean_tokens", "mean_sqrt_len_tokens"): lambda tokens: tokens.mean(axis=0),
    ("cls", "cls_token"): lambda tokens: tokens[0],
    ("lasttoken",): lambda tokens: tokens[-1],
    ("max", "max_tokens"): lambda tokens: tokens.max(axis=0),
}


class Encoder:
    def __init__(self, model: str) -> None:
        """`model` is a folder, or else an id on the Hugging Face hub."""
        self._tokenizer = Tokenizer.from_file(_find(model, "tokenizer.json")).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(
            _find(model, *_WEIGHTS), options, providers=["CPUExecutionProvider"]
        )
        self._inputs = [each.name for each in self._session.get_inputs()]
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = "sentence_embedding" if "sentence_embedding" in outputs else outputs[0]
        self._pool = _pooling(model) if self._run("").ndim > 1 else None
        tokens = (self._tokenizer.decode([each]) for each in self._tokenizer.get_vocab().values())
        counts = Counter(script for token in tokens for script in set(map(_script, token)))
        self._scripts = {script for script, count in counts.items() if count >= _TOKENS_PER_SCRIPT}

    def can_read(self, text: str) -> bool:
        """Whether most of it is in a script that the model knows. Bytes make Han weigh more."""
        letters = "".join(filter(str.isalpha, text))
        known = "".join(each for each in letters if _script(each) in self._scripts)
        return 2 * len(known.encode()) > len(letters.encode())

    def encode(self, text: str) -> Vectors:
        """A unit vector. One text at a time: in a quantised batch, texts change each other."""
        output = self._run(text)
        vector = self._pool(output) if self._pool else output
        return vector / np.linalg.norm(vector)

    def _run(self, text: str) -> Vectors:
        """A vector for each token, or just one if the model pools them itself."""
        encoding = self._tokenizer.encode(
            text, add_special_tokens=True, padding=None, truncation=Truncation(_MAX_TOKENS)
        )
        ids = np.array([encoding.ids], dtype=np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        [batch] = self._session.run([self._output], {name: given[name] for name in self._inputs})
        output: Vectors = batch[0]
        return output


def _script(character: str) -> str:
    """Such as LATIN or CJK."""
    return unicodedata.name(character, "").partition(" ")[0]


def _pooling(model: str) -> Callable[[Vectors], Vectors]:
    """The model's own way to make one vector of its tokens'. The mean, if it names none."""
    try:
        config = json.loads(Path(_find(model, _POOLING_FILE)).read_bytes())
    except FileNotFoundError:
        config = {"pooling_mode": "mean"}
    prefix = "pooling_mode_"
    flagged = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    named = config.get("pooling_mode") or flagged
    mode = named if isinstance(named, str) else " and ".join(named)
    for names, pool in _POOLINGS.items():
        if mode in names:
            return pool
    raise ValueError(f"{_POOLING_FILE} asks for {mode!r} pooling, not mean, cls, lasttoken or max")


def _find(model: str, *names: str) -> str:
    folder = Path(model).expanduser()
    if model.startswith(("/", ".", "~")) and not folder.is_dir():
        raise FileNotFoundError(f"{folder.absolute()} is not a folder")
    for name in names:
        if not folder.is_dir():
            try:
                return hf_hub_download(model, name)
            except EntryNotFoundError:
                continue
        if (folder / name).is_file():
            return str(folder / name)
    where = "the folder" if folder.is_dir() else "no such folder, and the hub"
    raise FileNotFoundError(f"{where} gave no {' or '.join(names)}")
