"""With real weights, tokenizers and chat templates."""

import base64
import io

import pytest
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.server.serving import example, on_loopback, serving

pytestmark = pytest.mark.extended


def test_the_first_example_of_the_docs(smol, smol_tokenizer, capsys):
    with on_loopback(smol_tokenizer, smol) as served:
        url = str(served.client.base_url)
        exec(example("parse").replace("http://127.0.0.1:8000/v1", url), {"__name__": "example"})
    assert capsys.readouterr().out == "name='Ann' age=31\n"


def test_the_model_sees_an_image():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = AutoProcessor.from_pretrained(name)
    processor.image_processor.do_image_splitting = False
    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    options = {
        "temperature": 0,
        "extra_body": {"structured_outputs": {"choice": [" Red", " Blue"]}},
    }
    with serving(processor, model) as served:
        for colour, detail in (("Red", "auto"), ("Blue", "low")):
            Image.new("RGB", (600, 40), colour).save(file := io.BytesIO(), "JPEG")
            url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
            image = {"type": "image_url", "image_url": {"url": url, "detail": detail}}
            content = [image, {"type": "text", "text": "What colour is it? Answer in one word."}]
            choice = served.choice([{"role": "user", "content": content}], **options)
            assert choice.message.content == f" {colour}"
