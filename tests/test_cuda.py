"""CUDA against the CPU. Only the test that is marked `real` downloads a model."""

import pytest
import stable_baselines3 as sb3
import tiny
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from test_agents import goods
from test_generation import ENDING, PROMPTS, frozen
from test_sharing import GROUPS, PARTS, WORDS, assert_plain, gradient, unshared

from collab_rlhf.agents import GRPO, PPO_SETTINGS, LMPolicy, TextPPO, with_kl
from collab_rlhf.experiments.cli import main
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.models import loading
from collab_rlhf.models.speedups.kinds import Speedup
from collab_rlhf.models.verification import load_backbone
from collab_rlhf.rewards import Classifier, Fluency, Relevance, Rubric
from collab_rlhf.sampling.generation import generate, token_log_probs
from collab_rlhf.tokens import PAD, padded, unpadded

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05)])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_generation_matches_the_cpu(model_of, family, precision, tolerance, cuda_graphs):
    name = model_of(family)
    base = load_backbone(name, loading.compute_for(name, "cuda", precision))
    backbone, prompts = base.with_top(base.blocks[-1:]), padded(PROMPTS, left=True)
    written = generate(backbone, prompts, 20, ENDING, cuda_graphs=cuda_graphs)
    hidden = backbone.hidden(written.prompts, written.responses, written.trunk)
    replayed = token_log_probs(backbone, hidden, written.responses, ENDING)
    responses, cpu = written.responses.cpu(), frozen(name)
    expected = token_log_probs(cpu, cpu.hidden(prompts, responses), responses, ENDING)
    for ours in (written.log_probs, replayed):
        assert (ours.cpu() - expected)[responses != PAD].abs().mean() < tolerance


def test_graphs_hold_no_memory_from_one_rollout_to_the_next(make_agent):
    agent, held = make_agent(device="cuda"), []
    for _ in range(2):
        agent.learn(1000)
        held.append(torch.cuda.memory_reserved())
    assert held[1] <= 1.05 * held[0]


def test_judges_match_the_cpu(classifier, model):
    texts = (["the film", "i saw the plot and it"], [" was good", " is very very bad"])
    for judge, name in [
        (Classifier, classifier),
        (Relevance, classifier),
        (Fluency, model),
        (Rubric, model),
    ]:
        options = {"rubric": "good"} if judge is Rubric else {}
        ours, expected = (
            judge(name, device=device, **options)(*texts) for device in ("cuda", "cpu")
        )
        assert ours == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"softmax_samples": 8},
        {"softmax_samples": 8, "dense_kl": True, "cuda_graphs": False},
    ],
)
def test_an_agent_learns_and_loads_on_a_cpu(make_agent, make_env, settings, tmp_path):
    agent = make_agent(device="auto", policy_kwargs={"precision": "bf16"}, **settings).learn(2000)
    assert agent.batch.actions.is_cuda
    agent.save(tmp_path / "agent")
    loaded = TextPPO.load(tmp_path / "agent", make_env(), device="cpu")
    assert evaluate_policy(loaded, loaded.get_env(), 20)[0] > 3


@pytest.mark.parametrize("part", [{}, {"lora_rank": 4}, {"train_blocks": "everything"}])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_rollout_is_the_trained_policys(make_agent, make_env, model_of, family, part):
    env = make_env(model=model_of(family), device="cuda")
    agent = make_agent(env, device="cuda", policy_kwargs=part).learn(400)
    agent.learning_rate = 0.0
    agent._setup_lr_schedule()
    agent.learn(1)
    assert agent.batch.log_ratios.abs().mean() > 1e-2
    assert (
        agent.learner().accumulate_gradient(agent.batch, torch.arange(16, device="cuda"))[
            "approx_kl"
        ]
        < 1e-6
    )


def test_stock_ppo_starts_at_ratio_one(make_env):
    settings = PPO_SETTINGS | {"n_steps": 48, "batch_size": 24, "learning_rate": 0.0}
    agent = sb3.PPO(LMPolicy, with_kl(make_env()), **settings, device="cuda").learn(48)
    assert agent.policy.device.type == "cuda"
    assert agent.logger.name_to_value["train/approx_kl"] < 1e-5


def test_a_run_resumes_and_exports(task):
    assert (
        main(["train", "--task", task, "--device", "cuda", "--steps", "128", "--out", "run"]) == 0
    )
    assert main(["train", "--resume", "run", "--steps", "640"]) == 0
    assert main(["export", "run", "exported"]) == 0
    written = generate(frozen("exported"), padded(PROMPTS, left=True), 4, ENDING, torch.Generator())
    assert (written.responses == tiny.ID["good"]).float().mean() > 0.3


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "qwen"])
def test_every_turn_is_the_trained_policys(make_agent, make_env, model_of, family, cuda_graphs):
    env = make_env(model=model_of(family), turn_env=tiny.Echo, stop="good", device="cuda")
    agent = make_agent(env, device="cuda", cuda_graphs=cuda_graphs).learn(400)
    agent.collect(agent._init_callback(None))
    rows = torch.arange(16, device="cuda")
    assert agent.learner().accumulate_gradient(agent.batch, rows)["approx_kl"] < 1e-6


@pytest.mark.usefixtures("small_scale")
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen"])
def test_groups_share_their_prompt_as_the_cache_grows_and_rows_leave(model_of, family, cuda_graphs):
    name = model_of(family)
    backbone = load_backbone(name, loading.compute_for(name, "cuda", "fp32"))
    assert Speedup.SHARING in backbone.speedups
    written = generate(backbone, padded(GROUPS, left=True), 24, ENDING, cuda_graphs=cuda_graphs)
    assert_plain(name, GROUPS, unpadded(written.responses), written.log_probs.cpu())


@pytest.mark.usefixtures("small_scale")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
@pytest.mark.parametrize("part", PARTS)
def test_a_trees_gradient_is_that_of_whole_rows(
    make_agent, make_env, model_of, part, precision, tolerance
):
    env = make_env(model=model_of("qwen"), prompts=WORDS, eval_prompts=["the"], device="cuda")
    options = PARTS[part] | {"precision": precision}
    agent = make_agent(env, GRPO, policy_kwargs=options, device="cuda", n_episodes=32).learn(200)
    agent._micro_batch_tokens = 20
    agent.clip_range = 100.0  # or rounding would decide which tokens are clipped
    ours, expected = gradient(agent)[0], gradient(unshared(agent))[0]
    assert (ours - expected).norm() < tolerance * expected.norm()


def test_a_4bit_base_learns(make_agent, make_env, tmp_path):
    pytest.importorskip("bitsandbytes")
    env = make_env(model=tiny.save_language_model(tmp_path / "model", "llama", hidden_size=64))
    options = {"lora_rank": 4, "load_in_4bit": True}
    agent = make_agent(env, GRPO, policy_kwargs=options, device="cuda", learning_rate=0.02)
    at_first = goods(agent.learn(1))
    assert goods(agent.learn(900)) > at_first + 0.5


@pytest.mark.real
def test_the_score_of_reviews_rises(cli):
    cli("train --task reviews --device cuda --steps 20000 --eval-every 20000 --out run")
    first, *_, last = Run.open("run").evaluations()
    assert last["score"] > first["score"] + 0.3
