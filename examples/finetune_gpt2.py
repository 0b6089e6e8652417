"""Fine-tune GPT-2 on paragraphs of uneven length, in micro-batches that add up to the full batch.

The usual loop divides each micro-batch's mean loss by their number, so a token of a short paragraph
counts for more than one of a long paragraph. `gv.accumulate` weights each by its tokens. This first
measures both against the full batch's gradient, and then trains with `accumulate`.
"""

import json
import os
import re
import tempfile
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import console

import numpy as np

import gradvalve as gv
from pictures import BLUE, GREY, ORANGE, picture

IGNORED = -100
MAX_TOKENS = 48
FULL, ACCUMULATED, USUAL = "Full batch", "gv.accumulate", "Usual loop"


def loss(model, batch):
    """The mean over the batch's predicted tokens, as `transformers` computes it."""
    return model(**batch).loss


def predicted_tokens(batch):
    """A row's first token is given, not predicted."""
    return (batch["labels"][:, 1:] != IGNORED).sum()


def usual_loop(model, batch, micro_batch_size: int) -> gv.Grads:
    """The gradient as plain PyTorch code tends to accumulate it: a mean of means."""
    starts = range(0, len(batch["labels"]), micro_batch_size)
    for start in starts:
        rows = {name: values[start : start + micro_batch_size] for name, values in batch.items()}
        (loss(model, rows) / len(starts)).backward()
    grads = gv.Grads({name: param.grad for name, param in model.named_parameters()})
    model.zero_grad()
    return grads


def with_peak_memory(function: Callable) -> tuple:
    """The result of `function`, and the most bytes of new tensors that it held at once."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = function()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    changes = sorted((e["ts"], e["args"]["Bytes"]) for e in events if e.get("name") == "[memory]")
    return result, int(np.cumsum([size for _, size in changes]).max())


def compare(model, batch, micro_batch_size: int) -> dict[str, dict]:
    """Each way's distance from the full batch's gradient, relative to its norm, and its memory."""
    accumulated = gv.accumulate(loss, micro_batch_size, weight=predicted_tokens)

    def full_batch():
        with gv.GradientCollector(model) as collector:
            collector.backward(loss(model, batch))
        return collector.grads

    # Dropout would draw other masks for other splits.
    model.eval()
    exact, peak = with_peak_memory(full_batch)
    figures = {FULL: {"distance": 0.0, "peak_bytes": peak}}
    for name, way in [
        (ACCUMULATED, lambda: accumulated(model, batch)[1]),
        (USUAL, lambda: usual_loop(model, batch, micro_batch_size)),
    ]:
        grads, peak = with_peak_memory(way)
        distance = float((grads - exact).norm() / exact.norm())
        figures[name] = {"distance": distance, "peak_bytes": peak}
    return figures


def train(model, draw_batch: Callable, options) -> list[float]:
    accumulated = gv.accumulate(loss, options.micro_batch_size, weight=predicted_tokens)
    optimizer = gv.optim.AdamW(model, lr=5e-5)
    model.train()
    losses = []
    bar = console.progress(range(options.steps), "Fine-tuning")
    for _ in bar:
        value, grads = accumulated(model, draw_batch())
        optimizer.step(grads.clip_by_norm(1.0))
        losses.append(float(value))
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def held_out_loss(model, batch) -> float:
    import torch

    model.eval()
    with torch.no_grad():
        return float(loss(model, batch))


def read_paragraphs(path: Path | None, needed: int) -> list[str]:
    """The different paragraphs of a file, or else of Python's own manual."""
    from pydoc_data.topics import topics

    try:
        text = path.read_text(encoding="utf-8-sig") if path else "\n\n".join(topics.values())
    except UnicodeDecodeError:
        raise console.UsageError(f"{path} is not UTF-8 text") from None
    blocks = re.split(r"\n\s*\n", unicodedata.normalize("NFC", text))
    paragraphs = sorted({" ".join(block.split()) for block in blocks if block.strip()})
    if len(paragraphs) < needed:
        raise console.UsageError(
            f"the text has {len(paragraphs)} different paragraphs, and two batches need {needed}: "
            "part them with blank lines, or lower --batch-size"
        )
    return paragraphs


def load(name: str) -> tuple:
    """The model, and a function that makes its batch of some paragraphs."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    except (OSError, ValueError) as error:
        raise console.UsageError(f"cannot load the model {name}: {error}") from None
    tokenizer.pad_token = tokenizer.eos_token

    def encode(paragraphs: Sequence[str]):
        texts = [paragraph + tokenizer.eos_token for paragraph in paragraphs]
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
        return batch

    return model, encode


def draw(path: Path, figures: dict, losses: list[float], before: float, after: float) -> None:
    with picture(path, inches=(12, 3.6)) as figure:
        distances, peaks, history = figure.subplots(1, 3)
        split = [figures[name]["distance"] for name in (ACCUMULATED, USUAL)]
        bars = distances.bar([ACCUMULATED, USUAL], split, color=[ORANGE, BLUE])
        distances.bar_label(bars, fmt="%.1e")
        distances.set(title="Distance from the full batch's gradient")
        megabytes = [way["peak_bytes"] / 1e6 for way in figures.values()]
        peaks.bar_label(peaks.bar(list(figures), megabytes, color=[GREY, ORANGE, BLUE]), fmt="%.0f")
        peaks.set(title="Peak megabytes, with the gradient")
        history.plot(losses, color=GREY, label="training batch")
        history.plot([0, len(losses)], [before, after], "o", color=ORANGE, label="held out")
        history.set(title="Loss a token", xlabel="step")
        history.locator_params(axis="x", integer=True)
        history.legend()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = console.Parser("finetune_gpt2", __doc__, steps=10, short_steps=2)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name or a folder; default: %(default)s"
    )
    parser.add_argument("--text", type=Path, help="paragraphs to learn; default: Python's manual")
    for flag, rows in [("--batch-size", 32), ("--micro-batch-size", 4)]:
        parser.add_argument(flag, type=console.at_least(1), default=rows, help=f"default: {rows}")
    options = parser.options(arguments)
    console.require("transformers", "torch")
    # At this level, PyTorch's profiler does not announce each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    import torch

    torch.manual_seed(options.seed)
    random = np.random.default_rng(options.seed)
    rows = options.batch_size
    paragraphs = read_paragraphs(options.text, needed=2 * rows)
    random.shuffle(paragraphs)
    model, encode = load(options.model)
    held_out, training = encode(paragraphs[:rows]), paragraphs[rows:]

    def draw_batch():
        return encode([training[row] for row in random.choice(len(training), rows, replace=False)])

    figures = compare(model, draw_batch(), options.micro_batch_size)
    before = held_out_loss(model, held_out)
    losses = train(model, draw_batch, options)
    after = held_out_loss(model, held_out)

    draw(options.picture, figures, losses, before, after)
    results = {
        "full_batch": figures[FULL],
        "accumulate": figures[ACCUMULATED],
        "usual_loop": figures[USUAL],
        "loss_before": before,
        "loss_after": after,
    }
    table = [
        [name, f"{way['distance']:.2g}", f"{way['peak_bytes'] / 1e6:.0f}"]
        for name, way in figures.items()
    ]
    console.report(options, results, [["Gradient", "From the full batch", "Peak MB"], *table])
    if not options.json:
        print(f"Held-out loss a token: {before:.3f} before fine-tuning, {after:.3f} after")


if __name__ == "__main__":
    console.run(main)
