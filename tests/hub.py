"""The tutorial's pretrained model."""

from helpers import require


def require_model():
    from huggingface_hub import hf_hub_download

    try:
        found = hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError:
        found = None
    require(found, "a copy of distilbert/distilgpt2")
