"""What counts as a word, in any script, and whether a text has the words of a query.

The databases' own tokenizers disagree with each other, and neither can split Chinese or Thai. So
text is split here, and their indexes are given only digests, which also keeps users' words out of
index pages that a deletion does not overwrite.
"""

import re
import struct
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache
from operator import add
from zlib import crc32

# Scripts with no spaces between words. Korean has them, but joins its particles to the word.
_UNSPACED = (
    "\u0e00-\u0eff\u0f00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese, Khmer
    "\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\uac00-\ud7af"  # kana and Hangul
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
)
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
# Marks that people type or leave out at will. Those of Indic scripts and Thai are vowels, and stay.
_OPTIONAL_MARK = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0670\u093c\ufe00-\ufe0f]")
_ARABIC_ARTICLE = re.compile(r"(?<!\S)(?:[وفبك]?ال|لل)(?=\S\S)")
_TATWEEL, _ZERO_WIDTH_SPACE = "\u0640", "\u200b"
# Letters that Unicode does not take for variants of others, though typists do.
_VARIANTS = str.maketrans("øłđðħıىیکةٱ", "olddhiييكها") | {ord("æ"): "ae", ord("œ"): "oe"}
_ASCII = bytes(ord(chr(n).lower() if n < 128 and chr(n).isalnum() else " ") for n in range(256))


@lru_cache(maxsize=16384)
def _folded(char: str) -> str:
    kind = unicodedata.category(char)
    if kind == "Cf" or char == _TATWEEL or (kind == "Mn" and _OPTIONAL_MARK.match(char)):
        return " " if char == _ZERO_WIDTH_SPACE else ""
    if kind == "Nd":
        return str(unicodedata.decimal(char))
    return char.translate(_VARIANTS) if kind[0] in "LMN" else " "


def fold(text: str) -> str:
    """Its words with spaces between them, each in one spelling: no case and no accents."""
    if text.isascii():
        return text.encode().translate(_ASCII).decode()
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    text = unicodedata.normalize("NFC", "".join(map(_folded, text)))
    return _ARABIC_ARTICLE.sub("", text)


def terms_of(text: str) -> set[str]:
    """Its words. Where no spaces show those, each character and each pair of characters."""
    if (folded := fold(text)).isascii():
        return set(folded.split())
    terms = set(_UNSPACED_RUN.sub(" ", folded).split())
    for run in _UNSPACED_RUN.findall(folded):
        terms.update(run, map(add, run, run[1:]))
    return terms


def digests(terms: Collection[str]) -> str:
    """Eight hex digits for each, with spaces between. Many words share one, so hits are checked."""
    return struct.pack(f">{len(terms)}I", *map(crc32, map(str.encode, terms))).hex(" ", 4)


class Phrases:
    """A query. Each part between its spaces must be in the text, with its words in that order.

    So `ann@example.com` and `ORD-1042` are found whole. No character is an operator.
    """

    def __init__(self, query: str) -> None:
        self.terms = terms_of(query)
        self._phrases = [_spaced(each) for each in query.split() if fold(each).strip()]

    def are_in(self, texts: Iterable[str]) -> bool:
        spaced = "\n".join(map(_spaced, texts))
        return bool(self._phrases) and all(each in spaced for each in self._phrases)


def _spaced(text: str) -> str:
    """With one space on each side of every word, or of every character of an unspaced script."""
    if not (folded := fold(text)).isascii():
        folded = _UNSPACED_RUN.sub(lambda run: f" {' '.join(run[0])} ", folded)
    return f" {' '.join(folded.split())} "
