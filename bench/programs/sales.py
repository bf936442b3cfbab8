"""A pandas job: grouping, joining, sorting, text and a row-wise Python function."""

import numpy
import pandas

random = numpy.random.default_rng(1)
rows = 400_000
sales = pandas.DataFrame({"shop": random.integers(0, 2000, rows), "price": random.random(rows)})
shops = pandas.DataFrame({"shop": range(2000), "city": [f"city {n % 90}" for n in range(2000)]})
for _ in range(2):
    joined = sales.merge(shops, on="shop")
    joined["city"] = joined["city"].str.upper()
    joined.groupby("city")["price"].quantile(0.9)
    joined.sort_values(["city", "price"]).head(20_000).apply(lambda row: row.price * 2, axis=1)
    joined.head(100_000).to_csv()
