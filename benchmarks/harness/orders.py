"""Short made-up orders, for models with real weights to extract."""

import random

from benchmarks.harness.documents import CITIES, NAMES, NOUNS, TEXT, record

SIX_FIELDS = record(
    customer_name=TEXT,
    city=TEXT,
    product=TEXT,
    quantity={"type": "integer"},
    unit_price={"type": "number"},
    is_paid={"type": "boolean"},
)
WITH_SUMMARY = record(
    customer=record(name=TEXT, age={"type": "integer"}, city=TEXT),
    order=record(product=TEXT, quantity={"type": "integer"}),
    summary=TEXT,
)


def prompts(seed):
    """Endless prompts for `SIX_FIELDS`."""
    rng = random.Random(seed)
    while True:
        first, last, city, noun = (
            rng.choice(pool.split()) for pool in (NAMES, NAMES, CITIES, NOUNS)
        )
        yield (
            f"Extract the order as JSON.\n\n{first} {last} from {city} ordered "
            f"{rng.randint(2, 90)} units of our {noun} at {rng.randint(100, 9999) / 100} "
            f"each, and {rng.choice(['has paid', 'has not paid yet'])}."
        )


def with_answers(count, seed=0):
    """Pairs of a prompt for `WITH_SUMMARY` and the fields that it states, by path."""
    rng = random.Random(seed)
    for _ in range(count):
        name, city, product = (rng.choice(pool.split()) for pool in (NAMES, CITIES, NOUNS))
        age, quantity = rng.randint(18, 90), rng.randint(2, 15)
        prompt = (
            "Extract the customer and the order as JSON, with a summary.\n\n"
            f"{name} is {age} years old and lives in {city}. "
            f"{name} ordered the product '{product}' in a quantity of {quantity}."
        )
        customer = {("customer", "name"): name, ("customer", "age"): age}
        order = {("order", "product"): product, ("order", "quantity"): quantity}
        yield prompt, {**customer, ("customer", "city"): city, **order}
