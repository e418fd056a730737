"""python -m benchmarks.plain_transformers MODEL TABLE train|infer: the loop that people write."""

import csv
import sys
from pathlib import Path

import torch
import transformers

_BATCH_SIZE = 16


def main(arch: str, table: Path, trains: bool) -> None:
    with table.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    tokenizer = transformers.AutoTokenizer.from_pretrained(arch)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(arch, num_labels=2)
    model.train(trains)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-5)
    torch.set_grad_enabled(trains)
    for start in range(0, len(rows), _BATCH_SIZE):
        batch = rows[start : start + _BATCH_SIZE]
        inputs = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
        loss = model(**inputs, labels=torch.tensor([int(row["label"]) for row in batch])).loss
        if trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3] == "train")
