"""A sentence-embedding model, run by ONNX Runtime on one thread."""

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
_MOST_UNKNOWN = 0.2  # of a text's tokens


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
        self._unknown = self._ids("\N{EGYPTIAN HIEROGLYPH A001}", add_special_tokens=False)[-1]
        self.encode("")  # a model of another kind fails here, not at the first task

    def can_read(self, text: str) -> bool:
        """An English model has no tokens for most of Chinese, for one."""
        ids = self._ids(text, add_special_tokens=False)
        return ids.count(self._unknown) < _MOST_UNKNOWN * len(ids)

    def encode(self, text: str) -> Vectors:
        """A unit vector. One text at a time: in a quantised batch, texts change each other."""
        ids = np.array([self._ids(text, add_special_tokens=True)], dtype=np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        [output] = self._session.run(None, {name: given[name] for name in self._inputs})[0]
        vector: Vectors = np.atleast_2d(output).mean(axis=0)  # over tokens, unless it pools itself
        return vector / np.linalg.norm(vector)

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        limit = Truncation(_MAX_TOKENS)
        return self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, padding=None, truncation=limit
        ).ids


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
