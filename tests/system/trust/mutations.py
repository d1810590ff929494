"""Good input, spoiled at random. FUZZ_SCALE multiplies the rounds, and FUZZ_SEED picks others."""

import copy
import os
import random

ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 2**31, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, 1e308),
    *("", " ", "\0", "a\nb", "..", "*", "{", "`", "%", "²", "٣", "摘要", "nan", "1e999", "x" * 300),
    *([], [[]], [None], [""], {}, {"": {}}, {"$ref": "#"}, {"type": 7}),
]
_ODD_BYTES = [
    *(bytes([each]) for each in b"\0\n\r\t \"'\\{}[]:,&*!|>%-_.e9\x80\xc0\xc1\xd6\xff"),
    *(
        b"\xdd\xff\xff\xff\xff",
        b"\xdc\x00\x40",
        b"\xd6\xff",
        b"\xed\xa0\x80",
        b"\\ud800",
        b"9" * 25,
    ),
]


def rounds(count):
    """A source of randomness for each round."""
    seed = os.environ.get("FUZZ_SEED", "0")
    for number in range(int(count * float(os.environ.get("FUZZ_SCALE", 1)))):
        yield random.Random(f"{seed} {number}")


def garbled(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, length = rng.randrange(len(data) + 1), rng.choice([0, 1, 1, 4, len(data)])
        elsewhere = rng.randrange(len(data) + 1)
        choices = b"", rng.randbytes(1), rng.choice(_ODD_BYTES), data[elsewhere : elsewhere + 12]
        data[at : at + length] = rng.choice(choices)
    return bytes(data)


def warped(rng, value):
    """Still well formed, so that it gets past the parser: a part is dropped, swapped or odd."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2])):
        places = list(_places(root))
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        match rng.randrange(5):
            case 0 if holder is not root:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(other[other_key])
            case 2 if isinstance(holder[key], str):
                holder[key] = garbled(rng, holder[key].encode()).decode(errors="ignore")
            case _:
                holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return root[0]


def spoiled(rng, value, encode):
    return garbled(rng, encode(value)) if rng.random() < 0.3 else encode(warped(rng, value))


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
