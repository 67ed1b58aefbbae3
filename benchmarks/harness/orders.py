"""Short made-up texts with the record that each one holds, to score extraction."""

import random

from benchmarks.harness.documents import CITIES, NAMES, NOUNS, TEXT, record

SCHEMA = record(
    customer=record(name=TEXT, age={"type": "integer"}, city=TEXT),
    order=record(product=TEXT, quantity={"type": "integer"}),
    summary=TEXT,
)


def orders(count, seed=0):
    """Pairs of a prompt and the fields that it states, by path."""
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
