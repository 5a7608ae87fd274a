"""Sending a run's model to the Hugging Face hub."""

from pathlib import Path

from perstep.core.errors import InputError, needs_extras
from perstep.core.files import read_json
from perstep.core.settings import READOUT
from perstep.trainer.run_folder import RunFolder, Summary

_RESTS_ON = {"adapter_config.json": "base_model_name_or_path", READOUT: "reference"}


def push(run: str | Path, name: str, *, public: bool = False) -> str:
    """Upload a finished run's model, tokenizer and card, and return the repository's URL.

    No episode, log or config is sent. The token is that of `hf auth login`, or `HF_TOKEN`.

    Args:
        run: The run folder. Its merged model is sent if it has one, and else its adapter.
        name: The repository, as `owner/name`. It is made if there is none.
        public: Whether a new repository is public.
    """
    folder = RunFolder(Path(run))
    if not folder.summary.is_file() or not folder.results:
        raise InputError(f"{run} is not the folder of a finished run")
    model = folder.results[-1]
    for file, key in _RESTS_ON.items():
        other = read_json(model / file).get(key) if (model / file).is_file() else None
        if other and Path(other).is_absolute():
            advice = f"For a whole model, run: perstep train --resume --out {run} --set merge=true"
            if model != folder.adapter:
                advice = "Train it from a model of the hub."
            raise InputError(f"it needs the model in {other}, which nobody else has. {advice}")
    with needs_extras():
        from huggingface_hub import HfApi, get_token

        from perstep.engine.loading import explaining
        from perstep.trainer import model_card
    if not get_token():
        raise InputError("there is no token for the hub: run `hf auth login`, or set HF_TOKEN")
    if not (model / model_card.CARD).is_file():
        model_card.write_cards(folder, Summary.model_validate(read_json(folder.summary)))
    hub = HfApi()
    with explaining(f"cannot push to {name}: "):
        url = hub.create_repo(name, private=not public, exist_ok=True)
        if not public and not hub.model_info(url.repo_id).private:
            raise InputError(f"{name} exists and is public: give --public to push to it")
        hub.upload_folder(repo_id=url.repo_id, folder_path=model, commit_message="Upload a model")
    return str(url)
