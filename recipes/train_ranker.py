"""Train a small click-through ranking model with Lightning, on Triton and on PyTorch.

    python recipes/train_ranker.py --data clicks.csv --label clicked

Every column but the label is a feature: numbers with many values are cut into quantiles, and the
rest are categories. Without --data, the data is synthetic.
"""

from __future__ import annotations

import argparse
import logging
import re
import sys
import unicodedata
from typing import Any

import lightning as L
import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader

import normswap
from helpers import data, runs
from normswap.functional import logit_, normal_

BUCKETS, EMBEDDING = 16, 16
TRUTH = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
MISSING = [*data.MISSING, "none"]


def synthetic_clicks(rows: int = 40_000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    user, item, price = rng.integers(50, size=rows), rng.integers(80, size=rows), rng.random(rows)
    taste = (rng.normal(size=(50, 2))[user] * rng.normal(size=(80, 2))[item]).sum(1)
    odds = np.exp(taste + rng.normal(size=80)[item] - 2 * price - 1)
    clicked = (rng.random(rows) < odds / (1 + odds)).astype(int)
    table = {"user": [f"u{n}" for n in user], "item": [f"i{n}" for n in item], "price": price}
    return pd.DataFrame({**table, "clicked": clicked}).astype(str)


def read_table(options: argparse.Namespace) -> pd.DataFrame:
    """Lower-case strings, with each row's place as its index."""
    path, label, separator = options.data, options.label, None
    if data.format_of(options, "csv") == "csv":
        text = unicodedata.normalize("NFKC", data.read_text(options))
        rows, separator = data.parse_csv(text, path, [label], padded=True)
        for place, row in rows.items():
            if any("\n" in cell and separator in cell for cell in row.values()):
                sys.exit(
                    f"error: {place}: a cell runs on into the next row; look for a stray quote"
                )
    else:
        rows = data.read_rows(options, [label], default="csv")
    table = pd.DataFrame(list(rows.values()), index=list(rows), dtype=object).fillna("")
    table = table.map(lambda cell: str(cell).strip().lower()).rename(columns=str.lower)
    if label not in table or table.shape[1] < 2 or table.columns.has_duplicates:
        sys.exit(f"error: {path} needs rows with {label!r} and features, each once; see --label")
    table.attrs["separator"] = separator
    return table


def to_numbers(values: pd.Series, decimal: str) -> pd.Series:
    """NaN where a value is no number with this decimal mark. Other marks group thousands."""
    group = "," if decimal == "." else "."
    is_grouped = values.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group} ]\d{{3}})+([{decimal}]\d*)?")
    plain = values.mask(is_grouped, values.str.replace(f"[{group} ]", "", regex=True))
    plain = plain.mask(plain.str.contains(group, regex=False), "").str.replace(decimal, ".")
    return pd.to_numeric(plain, errors="coerce")


def read_numbers(table: pd.DataFrame, name: str, decimal: str | None) -> pd.Series:
    """A column as numbers. Stops if it could be read in two ways, as 1,001 can."""
    values = table[name]
    # A point is a decimal point, unless the file shows that it may come from a comma's country.
    in_doubt = values.str.contains(",").any() or table.attrs.get("separator") == ";"
    if decimal or not in_doubt:
        return to_numbers(values, decimal or ".")
    point, comma = to_numbers(values, "."), to_numbers(values, ",")
    differ = (point - comma).abs() > 0
    if point.count() == comma.count() and differ.any():
        place = differ.idxmax()
        sys.exit(
            f"error: {place}: {name} is {values[place]!r}, which is {point[place]:g} with "
            f"--decimal . and {comma[place]:g} with --decimal , so give one of them"
        )
    return comma if comma.count() > point.count() else point


def encode(
    table: pd.DataFrame, label: str, decimal: str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's category numbers, and whether it was clicked."""
    clicks = table[label].str.replace(r"[.,]0+$", "", regex=True).map(TRUTH)
    if clicks.isna().any():
        place = clicks.index[clicks.isna()][0]
        sys.exit(f"error: {place}: {label} must be 0 or 1, got {table[label][place]!r}")
    if clicks.nunique() < 2 or clicks.value_counts().min() < 5:
        sys.exit(f"error: {label} must be 0 in at least five rows, and 1 in at least five")
    columns = []
    for name in sorted(set(table.columns) - {label}):
        values, numbers = table[name], read_numbers(table, name, decimal)
        is_number = numbers.notna() | values.isin(MISSING)
        if is_number.all() and numbers.nunique() > BUCKETS and not re.search(r"(\b|_)id$", name):
            values = pd.qcut(numbers, BUCKETS, labels=False, duplicates="drop")
        elif not is_number.all() and values[values.str.match(r"[-+$€£]?\d")].nunique() > BUCKETS:
            place = values.index[~is_number][0]
            print(f"note: {name} is read as categories; {place} has {values[place]!r}")
        columns.append(pd.factorize(values, use_na_sentinel=False)[0])
    return torch.from_numpy(np.stack(columns, 1)), torch.tensor(clicks.to_numpy(np.float32))


class Ranker(L.LightningModule):
    def __init__(self, sizes: list[int], base_rate: float, kernel: str) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, EMBEDDING) for size in sizes)
        self.mlp = nn.Sequential(
            nn.Linear(EMBEDDING * len(sizes), 256),
            normswap.SwishLayerNorm(256, kernel=kernel),
            nn.Linear(256, 64),
            normswap.SwishLayerNorm(64, kernel=kernel),
            nn.Linear(64, 1),
        )
        self.base_rate, self.kernel = base_rate, kernel

    @torch.no_grad()
    def on_fit_start(self) -> None:
        """Initialises here, where the parameters are already on their device."""
        for table in self.tables:
            normal_(table.weight, std=0.1, kernel=self.kernel)
        logit_(self.mlp[-1].bias.fill_(self.base_rate), eps=1e-6, kernel=self.kernel)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        embedded = [table(column) for table, column in zip(self.tables, features.T, strict=True)]
        return self.mlp(torch.cat(embedded, 1)).squeeze(1)

    def training_step(self, batch: Any) -> torch.Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main(argv: list[str] | None = None) -> None:
    gpu = runs.has_gpu()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    data.add_options(parser, "by default, synthetic clicks")
    parser.add_argument("--label", type=str.lower, default="clicked", help="the column of 0 and 1")
    parser.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--kernel", type=normswap.Kernel, default="triton" if gpu else "auto")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be positive")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    if options.data:
        features, clicks = encode(read_table(options), options.label, options.decimal)
    else:
        features, clicks = encode(synthetic_clicks(), "clicked")
    source = "rows" if options.data else "rows of synthetic data"
    print(f"{len(clicks)} {source}, {features.shape[1]} features, base rate {clicks.mean():.3f}")
    train, test = train_test_split(
        np.arange(len(clicks)), test_size=0.2, random_state=0, stratify=clicks
    )

    for kernel in (options.kernel, "pytorch"):
        L.seed_everything(0, verbose=False)
        model = Ranker((features.amax(0) + 1).tolist(), clicks[train].mean().item(), kernel)
        batches = DataLoader(
            train, 512, shuffle=True, collate_fn=lambda rows: (features[rows], clicks[rows])
        )
        trainer = L.Trainer(
            accelerator="cuda" if gpu else "cpu",
            devices=1,
            max_steps=options.steps,
            barebones=True,
        )
        trainer.fit(model, batches)
        scores = trainer.predict(model, DataLoader(features[test], 4096))
        backend = normswap.report(model).swapped[0].backend
        auc = roc_auc_score(clicks[test], torch.cat(scores))
        print(f"kernel={kernel} ran on {backend}: AUC {auc:.4f}")


if __name__ == "__main__":
    main()
