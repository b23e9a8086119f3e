"""The real Granite, exported and then loaded by an unchanged transformers."""

import pytest
from tiny_models import reload
from torch_helpers import torch, transformers

import jmoe

pytestmark = [pytest.mark.model, pytest.mark.exhaustive]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the capital of France? Answer in one word."


@pytest.mark.parametrize(
    ("format", "target", "dtype"),
    [("fp8_block", "transformers", "float32"), ("w4a16", "compressed-tensors", "auto")],
)
def test_an_export_answers_a_question(format, target, dtype, tmp_path):
    jmoe.interop.quantize_checkpoint(GRANITE, tmp_path, format=format, target=target)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    original = transformers.AutoTokenizer.from_pretrained(GRANITE)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    prompt, expected = (
        each.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        for each in (tokenizer, original)
    )
    assert torch.equal(prompt["input_ids"], expected["input_ids"])
    tokens = reload(tmp_path, dtype).generate(**prompt, max_new_tokens=4, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"{format}: {answer!r}")
    assert answer.startswith("Paris")
