"""A committee as a reward function of TRL's own trainer."""

import datasets
import pytest
import tiny
import trl

from collab_rlhf.rewards import Classifier, Committee, Reference


@pytest.mark.parametrize("chat", [False, True])
def test_a_real_grpo_step(tmp_path, classifier, chat):
    tokenizer = tiny.word_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    model = tiny.save_language_model(tmp_path / "model", "llama", tokenizer)
    prompts = [[{"role": "user", "content": text}] if chat else text for text in tiny.PROMPTS]
    committee = Committee([Classifier(classifier, device="cpu"), Reference()])
    config = trl.GRPOConfig(
        "out",
        max_steps=1,
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=8,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    rows = datasets.Dataset.from_dict({"prompt": prompts, "answer": ["good"] * len(prompts)})
    trainer = trl.GRPOTrainer(model, committee, config, rows, processing_class=tokenizer)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert logged["rewards/committee/mean"] == pytest.approx(0, abs=1e-5)
    assert logged["rewards/committee/std"] == pytest.approx((16 / 15) ** 0.5, abs=1e-4)
    assert logged["grad_norm"] > 0
