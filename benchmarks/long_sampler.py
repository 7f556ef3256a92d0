"""Our sampler against Transformers' continuous batching, on the prompts of a `LongWork`."""

import time

import peer_setup
import torch
import transformers as hf
from long_ours import agent_for
from long_work import LongWork
from work import report

from collab_rlhf.episode import Prompt
from collab_rlhf.sampling.sampler import Sampler

work = LongWork.from_argv()
agent = agent_for(work)
policy, codec = agent.policy, agent.sub_envs()[0].text_env.codec
groups = [codec.tokenize(Prompt(row)).ids for row in work.rows()[: work.groups]]
prompts = [ids for ids in groups for _ in range(work.group_size)]
model = hf.AutoModelForCausalLM.from_pretrained(work.model, dtype=peer_setup.DTYPE)
model.to(policy.device)


def ours(tokens: int) -> int:
    sampler = Sampler(policy.snapshot(), policy.sampling, cuda_graphs=True, keep_hidden=False)
    return sum(len(own.tokens) for own in sampler.complete(dict(enumerate(prompts)), tokens))


@torch.no_grad()
def generate_batch(tokens: int) -> int:
    ends = list(policy.sampling.end_tokens)
    sampling = hf.GenerationConfig(
        max_new_tokens=tokens, do_sample=True, top_k=0, eos_token_id=ends
    )
    batching = hf.ContinuousBatchingConfig(return_logprobs=True, **peer_setup.CONTINUOUS_BATCHING)
    outputs = model.generate_batch(
        prompts, sampling, continuous_batching_config=batching, progress_bar=False
    )
    return sum(len(output.generated_tokens) for output in outputs.values())


rates = {}
for write in (ours, generate_batch):
    write(4)  # warms up
    start = time.perf_counter()
    rates[write.__name__] = write(work.new_tokens) / (time.perf_counter() - start)
report(**rates, ratio=rates["ours"] / rates["generate_batch"])
