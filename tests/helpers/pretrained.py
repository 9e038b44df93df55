"""The one model that the tests download."""

import os

import pytest

NAME = "distilbert/distilgpt2"


def downloaded(kind):
    try:
        return kind.from_pretrained(NAME)
    except OSError as error:
        if os.environ.get("FIRSTFAULT_TEST_MODELS") == "required":
            raise
        pytest.skip(f"{NAME} cannot be downloaded: {error}")


def distilgpt2():
    from transformers import AutoModelForCausalLM

    return downloaded(AutoModelForCausalLM).train()
