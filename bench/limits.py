"""Processor seconds and memory for inputs at and past the limits: `python -m bench.limits`."""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

TEMPLATES = (
    "A shop sells {} apples in the morning and {} more in the afternoon, and then it closes. How many boxes are left?",
    "Let the first number be {} and let the second number be {}. Find the remainder of their sum when divided by two.",
    "A train runs for {} hours on the first day and for {} hours on the second day. On which day does it arrive?",
)
SIZES = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "vocab_size": 512, "max_position_embeddings": 4096}


def write_inputs(folder: Path) -> dict[str, list[str]]:
    aliases = ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 30))]
    (folder / "keys.yaml").write_text("\n".join([*aliases, "? *a29", ": 1"]))
    names = ["question", "answer", *(f"c{n}" for n in range(60_000))]
    (folder / "wide.csv").write_text(",".join(names) + "\n" + ",".join(["1"] * len(names)))
    (folder / "line.jsonl.gz").write_bytes(gzip.compress(b"x" * (1 << 22)) * 512)
    rows = [{"question": text, "answer": 1} for text in ("word " * 2_000_000, "1?")]
    (folder / "long.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "small.jsonl").write_text(json.dumps(rows[-1]))
    subprocess.run(
        [sys.executable, "-m", "milepost", "generate", json.dumps(SIZES), folder / "model"], check=True
    )
    draw = random.Random(0)
    for name, count in (("train", 20_000), ("test", 2_000)):
        texts = (draw.choice(TEMPLATES).format(*draw.sample(range(10**6), 2)) for _ in range(count))
        rows = [{"question": text, "answer": draw.randrange(2)} for text in texts]
        (folder / f"{name}.json").write_text(json.dumps(rows))
    return {
        "aliases in a key": ["plan", "keys.yaml"],
        "60,000 columns": ["prepare", "wide.csv", "out/wide.jsonl"],
        "a line of 2 GiB": ["prepare", "line.jsonl.gz", "out/line.jsonl"],
        "a small file, with --model": ["prepare", "small.jsonl", "out/small.jsonl", "--model=model"],
        "a row of 10 MB, with --model": ["prepare", "long.jsonl", "out/long.jsonl", "--model=model"],
        "20,000 problems": ["prepare", "train.json", "out/train.jsonl"],
        "2,000 against those": ["prepare", "test.json", "out/test.jsonl", "--against=out/train.jsonl"],
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in write_inputs(Path(folder)).items():
            command = [sys.executable, "-m", "milepost", *arguments]
            process = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            status, seconds = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
            print(f"{name}: status {status}, {seconds:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
