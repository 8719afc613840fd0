"""Train a small click-through ranking model with Lightning, on Triton and on PyTorch.

    python recipes/train_ranker.py --data clicks.csv --label clicked

Every column but the label is a feature: numbers with many values are cut into quantiles, and the
rest are categories. Without a file, the data is synthetic.
"""

from __future__ import annotations

import argparse
import csv
import io
import logging
import re
import sys
from pathlib import Path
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
from normswap.functional import logit_, normal_

BUCKETS, EMBEDDING = 16, 16
TRUTH = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}


def synthetic_clicks(rows: int = 40_000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    user, item, price = rng.integers(50, size=rows), rng.integers(80, size=rows), rng.random(rows)
    taste = (rng.normal(size=(50, 2))[user] * rng.normal(size=(80, 2))[item]).sum(1)
    odds = np.exp(taste + rng.normal(size=80)[item] - 2 * price - 1)
    clicked = (rng.random(rows) < odds / (1 + odds)).astype(int)
    table = {"user": [f"u{n}" for n in user], "item": [f"i{n}" for n in item], "price": price}
    return pd.DataFrame({**table, "clicked": clicked}).astype(str)


def read_csv(path: Path, label: str) -> pd.DataFrame:
    """Strings, by line number. The header is the first row with `label`, whatever the separator."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    for separator in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True
        )
        cells = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        rows = [(line, [cell.lower() for cell in row]) for line, row in cells if any(row)]
        start = next((i for i, (_, r) in enumerate(rows) if label in r and len(r) > 1), None)
        if start is not None:
            break
    else:
        sys.exit(f"error: {path} has no header with a column {label!r} and a feature; see --label")
    header = rows[start][1]
    named = [i for i, name in enumerate(header) if name]
    if len({header[i] for i in named}) < len(named):
        sys.exit(f"error: {path} has two columns with the same name")
    body = {line: row for line, row in rows[start + 1 :] if row != header}
    for line, row in body.items():
        if any(row[len(header) :]):
            sys.exit(f"error: {path}, line {line}: {len(row)} cells for {len(header)} columns")
    padded = [[row[i] if i < len(row) else "" for i in named] for row in body.values()]
    return pd.DataFrame(padded, index=list(body), columns=[header[i] for i in named], dtype=str)


def encode(table: pd.DataFrame, label: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's category numbers, and whether it was clicked."""
    clicks = table[label].str.replace(r"[.,]0+$", "", regex=True).map(TRUTH)
    if clicks.isna().any():
        line = clicks.index[clicks.isna()][0]
        sys.exit(f"error: line {line}: {label} must be 0 or 1, got {table[label][line]!r}")
    if clicks.nunique() < 2 or clicks.value_counts().min() < 5:
        sys.exit(f"error: {label} must be 0 in at least five rows, and 1 in at least five")
    columns = []
    for name in sorted(set(table.columns) - {label}):
        values = table[name]
        numbers = pd.to_numeric(values.str.replace(",", "."), errors="coerce")
        is_number = numbers.notna() | values.isin(["", "na", "n/a", "nan", "null", "-"])
        if is_number.all() and numbers.nunique() > BUCKETS and not re.search(r"(\b|_)id$", name):
            values = pd.qcut(numbers, BUCKETS, labels=False, duplicates="drop")
        elif not is_number.all() and values[values.str.match(r"[-+$€£]?\d")].nunique() > BUCKETS:
            line = values.index[~is_number][0]
            print(f"note: {name} is read as categories; line {line} has {values[line]!r}")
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


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a CSV file with a header")
    parser.add_argument("--label", type=str.lower, default="clicked", help="the column of 0 and 1")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--kernel", type=normswap.Kernel, default="triton" if gpu else "auto")
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    table = read_csv(options.data, options.label) if options.data else synthetic_clicks()
    features, clicks = encode(table, options.label if options.data else "clicked")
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
