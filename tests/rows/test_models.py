"""MODELS and filters follow every way of writing, in both ORMs."""

import pytest

from tests.helpers import Source
from tests.sites.shops import label_id

MODELS = {"Item": ["item:{pk}", "shelf:{shelf}", "sku:{sku}"], "Label": "label:{pk}"}
TAGS = ["item:1", "item:2", "shelf:1", "shelf:2", "shelf:3", "sku:s1", f"label:{str(label_id(2)).upper()}"]

# Each is a write, its numbers, and the tags that it must end.
BOTH = [
    ("save", 1, 3, "item:1 shelf:1 sku:s1"),
    ("move", 1, 2, "item:1 shelf:1 shelf:2 sku:s1"),
    ("update by sku", 2, 3, "item:2 shelf:2 shelf:3"),
    ("label", 2, 2, "item:2 shelf:2 label"),
    ("rename label", 1, 2, "label"),
]
EXACT = {
    "django": [
        *BOTH,
        ("save F", 1, 1, "item:1 shelf:1 sku:s1"),
        ("update a key with F", 3, 1, "shelf:1 shelf:2 shelf:3"),
        ("bulk_update", 2, 3, "item:2 shelf:2 shelf:3"),
        ("through", 1, 2, "item:1 shelf:1 sku:s1 label"),
        ("reverse add", 2, 3, "item:2 shelf:2 shelf:3"),
        ("set null", 1, 2, "item:2 shelf:2"),
        ("create", 9, 3, "shelf:3"),
        ("delete", 1, 1, "item:1 shelf:1 sku:s1"),
    ],
    "sqlalchemy": [
        *BOTH,
        ("save an expression", 1, 1, "item:1 shelf:1 sku:s1"),
        ("update a key", 3, 1, "shelf:1 shelf:2 shelf:3"),
        ("bulk update", 2, 3, "item:2 shelf:2 shelf:3"),
        ("add", 9, 3, "shelf:3"),
        ("add heir", 9, 3, "shelf:3"),
    ],
}


def ended(shop):
    sources = {tag: Source() for tag in TAGS}
    for tag, source in sources.items():
        shop.guard.get_or_load(tag, source, tags=[tag])
    return " ".join("label" if "label" in tag else tag for tag, source in sources.items() if source.calls)


@pytest.mark.parametrize(("orm", "case"), [(orm, case) for orm in EXACT for case in EXACT[orm]], ids=str)
def test_a_write_ends_the_tags_of_its_rows_before_and_after(make_shop, case):
    shop = make_shop(models=MODELS)
    ended(shop)
    shop.write(*case[:3])
    assert ended(shop) == case[3]


@pytest.mark.parametrize("write", [("update unpinned", 5, 1), ("upsert", 1, 2), ("raw", 2, 1), ("set null", 1, 2)])
def test_a_write_whose_rows_are_unknown_ends_every_tag_of_their_kind(make_shop, write):
    shop = make_shop(models=MODELS)
    ended(shop)
    shop.write(*write)
    assert {"item:2", "shelf:2"} <= set(ended(shop).split())


@pytest.mark.parametrize("orm", ["django"])
def test_a_model_and_its_proxy_and_its_heir_each_keep_their_tags(make_shop):
    shop = make_shop(models={"Item": "item:{pk}", "Bargain": "shelf:{shelf_id}", "Book": "sku:{sku}"})
    shop.write("make heir", 1, 1)
    for write in ("save", "move", "update heir"):
        ended(shop)
        shop.write(write, 1, 1)
        assert ended(shop) == "item:1 shelf:1 sku:s1"


@pytest.mark.parametrize(
    "write",
    [
        "INSERT INTO item (sku, price) VALUES ('other', 1), ('new', 1)",
        "INSERT INTO item (sku, price) SELECT 'new', 1",
        "INSERT INTO item (sku, price) VALUES ('n' || 'ew', 1)",
        "UPDATE item SET sku = 'new' WHERE id = 1",
        "UPDATE item SET sku = 'n' || 'ew' WHERE price = 10",
    ],
)
def test_a_filter_never_denies_a_row_however_it_arrived(make_shop, write):
    shop = make_shop(filters={"ids": "pk", "skus": "sku"})
    ids, skus = shop.guard.filter("ids"), shop.guard.filter("skus")
    ids.rebuild(), skus.rebuild()
    assert "new" not in skus
    shop.sql(write)
    assert "new" in skus and all(pk in ids for (pk,) in shop.sql("SELECT id FROM item"))
