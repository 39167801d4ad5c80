"""TextGenerator beside onnxruntime-genai and llama.cpp, sampling included, on Linux.

`make bench-generation` builds llama-cpp-python for this processor, in an environment of its own.
For each length every engine gets a new process, and they take turns on the same random prompts.
"prefill" is the time to the first token, "decode" the median time between later ones, and "MB" the
process's peak resident memory. A ratio is an engine's time over octavo's. Every engine decodes one
token in each step, so octavo's drafts are off; `benchmarks.drafting` measures those.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.memory import process_status

NEW_TOKENS = 48
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.95}

# Given a prompt, it yields something for each new token.
Stream = Callable[[list[int]], Iterator[Any]]


def octavo(folder: Path, threads: int, context: int, **options: Any) -> Stream:
    import octavo as oc

    generator = oc.TextGenerator(folder, threads=threads, **options)
    options = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "drafts": False, **SAMPLING}
    return partial(generator.stream, **options)


def genai(folder: Path, threads: int, context: int, **search: Any) -> Stream:
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}, "search": search}))
    model = og.Model(config)
    tokenizer = og.Tokenizer(model)

    def stream(prompt: list[int]) -> Iterator[str]:
        parameters, text = og.GeneratorParams(model), tokenizer.create_stream()
        lengths = {"min_length": len(prompt) + NEW_TOKENS, "max_length": context}
        parameters.set_search_options(do_sample=True, **lengths, **SAMPLING)
        generator = og.Generator(model, parameters)
        generator.append_tokens(prompt)
        while True:
            generator.generate_next_token()
            yield text.decode(generator.get_next_tokens()[0])

    return stream


def llama(folder: Path, threads: int, context: int, **options: Any) -> Stream:
    import llama_cpp

    sizes = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads}
    model = llama_cpp.Llama(str(folder / "q4_0.gguf"), verbose=False, **sizes, **options)
    temperature, top_k, top_p = SAMPLING.values()
    return partial(model.generate, temp=temperature, top_k=top_k, top_p=top_p, min_p=0)


ENGINES: dict[str, Callable[..., Stream]] = {
    "octavo": octavo,
    "octavo-int8": partial(octavo, kv_cache="int8"),
    "genai": genai,
    "genai-chunked": partial(genai, chunk_size=256),
    "llama.cpp": llama,
    "llama.cpp-flash": partial(llama, flash_attn=True),
}


@cache
def _opened(engine: str, folder: Path, threads: int, context: int) -> Stream:
    stream = ENGINES[engine](folder, threads, context)
    list(islice(stream(list(range(100, 116))), 4))
    return stream


def _measure(engine: str, folder: Path, threads: int, prompt: list[int]) -> list[float]:
    stream = _opened(engine, folder, threads, len(prompt) + NEW_TOKENS + 1)
    time.sleep(0.1)  # The last engine's threads may still be spinning.
    start = time.perf_counter()
    moments = [time.perf_counter() for _ in islice(stream(prompt), NEW_TOKENS)]
    step = statistics.median(np.diff(moments))
    return [(moments[0] - start) * 1e3, step * 1e3, process_status("VmHWM")]


def compare(args: argparse.Namespace, length: int) -> dict[str, Any]:
    """Return each engine's medians over the turns."""
    rng, context = np.random.default_rng(length), multiprocessing.get_context("spawn")
    turns: dict[str, list[list[float]]] = {engine: [] for engine in args.engines}
    with ExitStack() as stack:
        pools = {engine: stack.enter_context(ProcessPoolExecutor(1, context)) for engine in turns}
        for _ in range(args.turns):
            job = args.model, args.threads, rng.integers(200, 30_000, length).tolist()
            for engine, pool in pools.items():
                turns[engine].append(pool.submit(_measure, engine, *job).result())
    return {engine: np.median(rows, axis=0) for engine, rows in turns.items()}


def main() -> None:
    from octavo.runtime.limits import default_threads

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a folder from benchmarks.language_models")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 1000, 4000])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    print(f"{'':24}{'prefill, ms':>12}{'ratio':>7}{'decode, ms':>12}{'ratio':>7}{'MB':>7}")
    for length in args.lengths:
        figures = compare(args, length)
        for engine, row in figures.items():
            ratios = row / figures[args.engines[0]]
            print(
                f"{length:6}  {engine:16}{row[0]:12.1f}{ratios[0]:7.2f}"
                f"{row[1]:12.2f}{ratios[1]:7.2f}{row[2]:7.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
