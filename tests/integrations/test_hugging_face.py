import peft
import pytest
import torch
import transformers

import normswap
from tests.models import assert_same_step, batch, build, pair
from tests.support import DEVICE


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_the_trainer_has_stocks_weight_decay_groups_and_weights(family, tmp_path):
    model, stock = pair(family)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 50, (8, 8)).tolist()]
    results = []
    for m in (normswap.patch(model, kernel="triton"), stock):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=DEVICE == "cpu",
            report_to=[],
        )
        trainer = transformers.Trainer(m, arguments, train_dataset=rows)
        results.append(
            (trainer.get_decay_parameter_names(m), trainer.train().training_loss, m.state_dict())
        )
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1:], results[1][1:], rtol=1e-4, atol=1e-5)


def with_lora(model):
    torch.manual_seed(1)
    options = {"target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
    return peft.get_peft_model(
        model, peft.LoraConfig(modules_to_save=["post_attention_layernorm"], **options)
    )


@pytest.mark.parametrize("when", ["before", "after"])
def test_lora_trains_saves_and_merges(when, tmp_path):
    (model, stock), inputs = pair("llama"), batch("llama")
    model = with_lora(normswap.patch(model, kernel="triton") if when == "before" else model)
    if when == "after":
        normswap.patch(model, kernel="triton", strict=True)
    assert_same_step(model, with_lora(stock), inputs)
    active = [entry for entry in normswap.report(model).swapped if "modules_to_save" in entry.name]
    assert [entry.backend for entry in active] == ["triton"] * 2

    torch.optim.SGD(model.parameters(), lr=0.1).step()
    expected = model(**inputs).logits
    model.save_pretrained(tmp_path)
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(build("llama"), tmp_path)
    for other in (loaded, model.merge_and_unload()):
        torch.testing.assert_close(other(**inputs).logits, expected, rtol=1e-4, atol=1e-5)
