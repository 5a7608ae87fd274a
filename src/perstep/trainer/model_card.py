"""The card that goes with a trained model: what it is, how it did, and how to load it.

A card may be published, so it names no folder of this machine, and quotes no task or prompt.
"""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from perstep.core.files import read_json, read_toml, write_lines
from perstep.core.settings import GUIDANCE, READOUT
from perstep.evaluate.success import Evaluation
from perstep.trainer.run_folder import Fit, RunFolder, Summary

CARD = "README.md"

_OF_PLAY = ("thinking", "chat_template_kwargs", "temperature", "top_p", "max_tokens", "stop")
_STOCK = """\
```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(NAME){needs}
tokenizer = AutoTokenizer.from_pretrained(NAME)  # with the chat template that it was trained in
```"""


def write_cards(run: RunFolder, summary: Summary) -> None:
    """Put a card beside the model that a run has measured, in each form that it has."""
    for folder in run.results:
        write_lines(folder / CARD, [card(run, summary, folder)])


def card(run: RunFolder, summary: Summary, folder: Path) -> str:
    settings = read_toml(run.config) if run.config.is_file() else {}
    adapter = folder / "adapter_config.json"
    base = read_json(adapter)["base_model_name_or_path"] if adapter.is_file() else None
    start = str(base or settings.get("model", "a model"))
    data = ModelCardData(
        base_model=None if Path(start).is_absolute() else start,
        library_name="peft" if adapter.is_file() else None,
        tags=["perstep"],
    )
    count = summary.best_update if summary.collapsed else summary.updates
    updates = f"{count} update{'s' * (count != 1)}"
    kind = "a LoRA adapter for" if adapter.is_file() else "a fine-tune of"
    return "\n\n".join(
        [
            f"---\n{data.to_yaml()}\n---",
            f"# {Path(start).name}, trained with perstep",
            f"This is {kind} `{_short(start)}`. It was trained {_source(settings)} for "
            f"{updates} with the method `{_short(settings.get('method', 'auto'))}`.",
            "## Held-out result",
            *_results(summary),
            "## Use",
            "`NAME` is this folder, or its name on the hub.",
            *_use(run, folder, settings),
        ]
    )


def _short(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


def _source(settings: dict[str, Any]) -> str:
    if "data" in settings:
        return f"on `{_short(settings['data'])}`"
    if not (env := settings.get("env")):
        return ""
    tasks = env.get("id") if env["name"] == "verifiers" else env.get("data")
    on = f"on `{_short(tasks)}` " if isinstance(tasks, str) else ""
    return f"{on}in the environment `{_short(env['name'])}`"


def _results(summary: Summary) -> list[str]:
    def row(name: str, result: Evaluation) -> str:
        means = (f"{result.rewards[r]:.3f}" if r in result.rewards else "" for r in after.rewards)
        return _row(name, result.as_return() if by_return else result, *means, result.episodes)

    after = summary.after
    by_return = any(result.by_return for result in (summary.before, summary.best, after))
    rows = [row("Before training", summary.before)]
    if summary.collapsed:
        rows.append(row(f"This model, of update {summary.best_update}", summary.best))
    rows.append(row("The last model" if summary.collapsed else "This model", after))
    measure = "Fit" if isinstance(after, Fit) else "Return" if by_return else "Success"
    header = ["Model", measure, *(f"`{name}`" for name in after.rewards), "Episodes"]
    table = "\n".join([_row(*header), "|---" * len(header) + "|", *rows])
    chosen = " This model was chosen as the best on these tasks, so its figure is optimistic."
    note = "These tasks were never trained on. The intervals are 95%, and of one run."
    if summary.collapsed and not summary.best_update:
        chosen = " Training made the model worse, so this is the one that the run started from."
    failure = [f"Note that {summary.failure}."] if summary.failure else []
    return [table, note + chosen * summary.collapsed, *failure]


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _use(run: RunFolder, folder: Path, settings: dict[str, Any]) -> list[str]:
    if (folder / READOUT).is_file():
        return ["It is a reward model: `perstep judge LOG --judge NAME`."]
    if not run.writes_text(folder):
        return ["Give it to perstep as `--model NAME`."]
    needs = "  # with peft installed" * (folder / "adapter_config.json").is_file()
    used = {key: settings[key] for key in _OF_PLAY if settings.get(key) not in (None, [], {})}
    told = ", ".join(f"`{key} = {json.dumps(value)}`" for key, value in used.items())
    is_guided = settings.keys() & {"instructions", "guidance"} or (run.path / GUIDANCE).is_file()
    guided = " Its system prompt had further instructions, which are kept in the run's folder."
    return [
        _STOCK.format(needs=needs),
        "To serve it: `perstep serve --model NAME`.",
        f"It was trained with {told}." + guided * bool(is_guided),
    ]
