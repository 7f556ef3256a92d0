"""Against TRL's own trainers: a committee as their reward, and our losses beside theirs."""

from typing import get_args

import datasets
import pytest
import tiny
import torch
import trl

from collab_rlhf.agents import GRPO, RLOO
from collab_rlhf.agents.losses import LossType
from collab_rlhf.rewards import Classifier, Committee, Member, Reference
from collab_rlhf.tokens import unpadded


@pytest.mark.parametrize(("chat", "batch"), [(False, 8), (True, 16)])
def test_a_real_grpo_step(tmp_path, classifier, chat, batch):
    tokenizer = tiny.word_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    model = tiny.save_language_model(tmp_path / "model", "llama", tokenizer)
    prompts = [[{"role": "user", "content": text}] if chat else text for text in tiny.PROMPTS]
    committee = Committee([Classifier(classifier, device="cpu"), Member(Reference(), weight=0)])
    config = trl.GRPOConfig(
        "out",
        max_steps=1,
        per_device_train_batch_size=batch,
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
    assert logged["rewards/committee/std"] == pytest.approx((batch / (batch - 1)) ** 0.5, abs=1e-4)
    assert logged["grad_norm"] > 0


@pytest.mark.parametrize(
    ("algorithm", "loss_type"), [*((GRPO, name) for name in get_args(LossType)), (RLOO, "luspo")]
)
def test_advantages_and_losses_are_trls(
    make_agent, make_env, model, monkeypatch, algorithm, loss_type
):
    """TRL's own trainer is handed our rollout's tokens, rewards and weights."""
    # TRL gives GPT-2 no position ids, so its log-probabilities are right only with no padding.
    prompts = [prompt for prompt in tiny.PROMPTS if len(prompt.split()) == 3]
    beta, env = 0.3, make_env(prompts=prompts, reward=lambda p, r: [len(t) % 7 / 3 for t in r])
    loss = {"loss_type": loss_type, "clip_range_high": 0.28}
    agent = make_agent(env, algorithm, kl_coef=beta, learning_rate=1e-3, **loss).learn(60)
    own = {
        "use_bias_correction_kl": False,
        "loss_type": loss_type,
        "epsilon_high": 1.28 if loss_type == "cispo" else 0.28,
        "max_completion_length": agent.policy.text.max_new_tokens,
    }
    sampler = agent.policy.plain_model()
    agent.collect(agent._init_callback(None))
    batch, mask = agent.batch, agent.batch.mask
    assert not mask.all() and batch.log_ratios.abs().max() > 0.05

    name = algorithm.__name__
    config = getattr(trl, f"{name}Config")(
        "out",
        per_device_train_batch_size=16,
        num_generations=4,
        num_iterations=2,
        beta=beta,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_dropout=True,
        report_to="none",
        **own if algorithm is GRPO else {},
    )
    rows = [{"prompt": episode.prompt.text} for episode in batch.episodes]
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        lambda completions, **_: batch.rewards.sum(1).tolist(),
        config,
        datasets.Dataset.from_list(rows),
    )
    trainer.model.train().load_state_dict(sampler.state_dict())
    generate = trainer._generate_single_turn

    def ours(*args, **kwargs):
        theirs, tokens = generate(*args, **kwargs), unpadded(batch.actions)
        return (tokens, *theirs[1:]) if isinstance(theirs, tuple) else tokens

    monkeypatch.setattr(trainer, "_generate_single_turn", ours)
    theirs = trainer._generate_and_score_completions(rows)
    torch.testing.assert_close(
        batch.targets["advantages"][:, 0], theirs["advantages"], atol=1e-4, rtol=1e-4
    )

    if algorithm is GRPO:  # after an update, so that some ratios are clipped
        agent.train()
        trainer.model.load_state_dict(agent.policy.plain_model().state_dict())
    figures = agent.learner().accumulate_gradient(agent.batch, torch.arange(16))
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer._compute_loss(trainer.model, theirs)
    loss.backward()
    if algorithm is GRPO:
        assert figures["clip_fraction"] > 0
    if algorithm is GRPO and loss_type not in ("cispo", "vespo"):  # which differ by a constant
        assert float(figures["loss"]) == pytest.approx(loss.item(), abs=1e-5)
    theirs = trainer.model.transformer.h[-2:].parameters()
    for our, their in zip(agent.policy.blocks.parameters(), theirs, strict=True):
        torch.testing.assert_close(our.grad, their.grad, atol=1e-4, rtol=1e-3)
