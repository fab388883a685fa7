"""`python -m benchmarks.sampling`: what sampling costs over greedy decoding, as the median of alternating rounds."""

import statistics
import time

import regard
from benchmarks.rows import SMOLLM2
from regard.spec import Options

NEW_TOKENS, ROUNDS = 32, 5
OPENINGS = ["The council met to", "She opened the letter and", "Water boils when", "How do I sort a"]
WAYS: dict[str, Options] = {
    "temperature": {"temperature": 1.0, "top_k": 0, "top_p": 1.0},
    "top-p": {"temperature": 0.8, "top_k": 0, "top_p": 0.9},
    "top-k and top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
}


def _seconds(model: regard.Model, prompts: list[str], options: Options) -> float:
    start = time.perf_counter()
    model.generate(prompts, min_tokens=NEW_TOKENS, max_tokens=NEW_TOKENS, **options)
    return time.perf_counter() - start


def main() -> None:
    for precision in ("float32", "int8"):
        model = regard.load(SMOLLM2, precision, prefix_cache=False)
        for prompts in (OPENINGS[:1], [f"{number}. {text}" for number in range(4) for text in OPENINGS]):
            rounds = [[_seconds(model, prompts, way) for way in ({}, *WAYS.values())] for _ in range(1 + ROUNDS)]
            costs = (statistics.median(times[at] / times[0] for times in rounds[1:]) for at in range(1, len(WAYS) + 1))
            told = ", ".join(f"{name} {cost - 1:+.1%}" for name, cost in zip(WAYS, costs, strict=True))
            print(f"{precision}, {len(prompts)} at once: {told}", flush=True)


if __name__ == "__main__":
    main()
