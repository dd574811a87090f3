"""The figures of docs/verification.md: `python benchmarks/accuracy.py`. It downloads four small models."""

import tempfile
import warnings
from pathlib import Path

import numpy as np

import gptmap

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
FLAN = "google/flan-t5-small"
PRETRAINING = {"layout": "gpt2-pretraining"}
STOCK = [{"tp": a, "tp2": b, "graph": "stock"} for a, b in ((2, 2), (4, 2), (4, 4))]

# Each is converted at these degrees, in both dtypes.
RIGHT = [
    ("GPT-2", GPT2, [{"tp": 2, **PRETRAINING}, {"tp": 12, **PRETRAINING}]),
    ("GPT-2, stock graph", GPT2, STOCK),
    ("SmolLM2-135M-Instruct", SMOLLM, [{"tp": 3}, {"tp": 6, "attention_tp": 3}]),
    ("Pythia-70m", PYTHIA, [{"tp": 2}, {"tp": 8}]),
    ("Flan-T5-small", FLAN, [{"tp": 1}, {"tp": 2}]),
]
# In every layer, the first two shards of this variable are swapped.
SWAPPED = [
    ("GPT-2", GPT2, 12, "feed_forward.intermediate.bias"),
    ("SmolLM2-135M-Instruct", SMOLLM, 3, "attention.heads.q.weight"),
    ("Pythia-70m", PYTHIA, 8, "feed_forward.intermediate.bias"),
    ("Flan-T5-small", FLAN, 2, "feed_forward.output.weight"),
]


def verified(model, spoil=None, **options):
    adapted = {"allow_config_mismatch": model == SMOLLM}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = gptmap.to_ipu(
            model, Path(folder, "checkpoint"), sync=False, allow_overflow=True, **options, **adapted
        ).path
        if spoil:
            spoil(checkpoint)
        return gptmap.verify(checkpoint, model, **adapted)


def swapping(ending):
    def spoil(checkpoint):
        for path in checkpoint.glob(f"model/*.{ending}.npz"):
            with np.load(path) as archive:
                shards = archive[path.stem]
            shards[[0, 1]] = shards[[1, 0]]
            np.savez(path, **{path.stem: shards})

    return spoil


def degrees(options):
    text = f"{options['tp']}x{options['tp2']}" if "tp2" in options else str(options["tp"])
    return f"{text} (attention {options['attention_tp']})" if "attention_tp" in options else text


def verdict(result):
    if result:
        return "passes"
    return "overflows" if all("overflows" in failure for failure in result.failures) else " ".join(result.failures)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*headings):
    print()
    row(*headings)
    print("|---" * len(headings) + "|")


def right_conversions():
    table(
        "Model", "Degrees", "dtype", "Layer error", "Logit error", "Top-1 agreement", "Loss", "Source's loss", "Result"
    )
    halves = {}
    for title, model, variants in RIGHT:
        for dtype in ("float32", "float16"):
            results = [verified(model, dtype=dtype, **options) for options in variants]
            worst = max(results, key=lambda result: result.logit_error)
            row(
                title,
                ", ".join(map(degrees, variants)),
                dtype,
                f"{max(max(result.layer_errors) for result in results):.1e}",
                f"{worst.logit_error:.2g}",
                f"{min(result.top1_agreement for result in results):.1%}",
                f"{worst.checkpoint_loss:.4f}",
                f"{worst.source_loss:.4f}",
                " and ".join(dict.fromkeys(map(verdict, results))),
            )
        halves[title] = results[0]
    return halves


def peaks(results):
    table("Model", "Largest value", "Where", "First layer above 65504")
    for title, result in results.items():
        largest = max(result.float16_peaks, key=lambda peak: peak.value)
        first = next((peak.layer for peak in result.float16_peaks if peak.value > 65504), "none")
        row(title, f"{float(f'{largest.value:.3g}'):,.0f}", f"{largest.place}, layer {largest.layer}", first)


def faults():
    table("Model", "Degree", "Variable", "Smallest layer error")
    for title, model, degree, ending in SWAPPED:
        result = verified(model, swapping(ending), tp=degree, dtype="float32")
        row(title, degree, f"`{ending}`", f"{min(result.layer_errors):.1e}")
    zeros = verified(GPT2, tp=4, pad_rows="zero", **PRETRAINING)
    print(f"\nGPT-2 with zero padding at degree 4: the loss with padding is {zeros.padded_loss:.2f}.")


if __name__ == "__main__":
    warnings.simplefilter("ignore", gptmap.GptmapWarning)
    peaks(right_conversions())
    faults()
