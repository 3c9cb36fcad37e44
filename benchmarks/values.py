"""What gets cached. Sizes are those of the pickle, to within a few percent."""

import functools
import pickle
import random
from typing import Any

SIZES = {"100 B": 100, "500 B": 500, "30 kB": 30_000, "1 MB": 1_000_000, "30 kB of text": 30_000}
_WORDS = ("oak", "steel", "linen", "chair", "table", "lamp", "shelf", "round", "narrow", "folding", "blue", "matte")


def _text(length: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(_WORDS, k=length // 4))[:length]


def _product(pk: int) -> dict[str, Any]:
    return {
        "id": pk,
        "sku": f"SKU-{pk:08}",
        "name": _text(30, pk),
        "price": 19.99 + pk,
        "stock": pk % 97,
        "active": True,
        "tags": [f"tag-{pk + n}" for n in range(3)],
        "description": _text(315, pk + 1),
    }


@functools.cache
def _template(size: str) -> Any:
    if size == "100 B":
        return {"id": 0, "name": _text(47, 0), "price": 19.99}
    if size == "500 B":
        return _product(0)
    each = len(pickle.dumps([_product(pk) for pk in range(50)])) / 50
    return {"id": 0, "products": [_product(pk) for pk in range(round(SIZES[size] / each))]}


def value(size: str, pk: int) -> Any:
    """It differs for each pk, so that a check can tell one key's value from another's."""
    return f"{pk} {PAGE.decode()}" if size.endswith("text") else {**_template(size), "id": pk}


PAGE = _text(30_000, 0).encode()
