"""Two real processes, started by `accelerate launch`."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
import two_processes
import two_shards

from collab_rlhf.agents import GRPO, TextPPO
from collab_rlhf.agents.checkpoint import read_checkpoint
from collab_rlhf.experiments.runs.folder import Run
from collab_rlhf.sampling.sampler import Completion, Sampler


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def joined(halves, group_size):
    """The completions of the episodes that the processes divided, group by group."""
    order = torch.arange(16).view(2, -1, group_size).transpose(0, 1).flatten()
    episodes = [*halves[0], *halves[1]]
    return [Completion(episodes[row].actions, episodes[row].log_probs) for row in order]


ALONE = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
LAUNCH = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "2"]
FSDP = ["--use_fsdp", "--fsdp_version", "2"]


def launched(*arguments):
    command = [*LAUNCH, "--main_process_port", str(free_port()), *arguments]
    done = subprocess.run(
        command, env=os.environ | ALONE, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done


def test_two_processes_train_as_one(model, task, monkeypatch):
    done = launched("--multi_gpu", two_processes.__file__, model, task)
    first, second = (torch.load(f"seen{rank}.pt", weights_only=False) for rank in (0, 1))

    for name in first:
        assert (first[name][0] == second[name][0]).all() and first[name][2] == second[name][2]
    assert first["unseeded"][1] == second["unseeded"][1]
    for algorithm, group_size in ((TextPPO, 1), (GRPO, 4)):
        weights, written, steps = first[algorithm.__name__]
        other = second[algorithm.__name__][1]
        assert [e.prompt.ids for e in written] != [e.prompt.ids for e in other]
        batch = joined([written, other], group_size)
        monkeypatch.setattr(Sampler, "complete", lambda *_, batch=batch, **__: batch)
        agent = two_processes.one_update(algorithm, model)
        assert agent.num_timesteps == steps
        torch.testing.assert_close(agent.policy.parameters_to_vector(), weights, atol=2e-5, rtol=0)

    assert [path.name for path in Path().glob("agent*")] == ["agent0.zip"]
    assert len(list(Path("logs").rglob("events*"))) == len(list(Path("whole").glob("events*"))) == 1
    whole, halves = Run.open("whole"), Run.open("halves")
    weights = (safetensors.torch.load_file(run.checkpoint) for run in (whole, halves))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert [(row["step"], row["episodes"]) for row in whole.evaluations()][-1] == (256, 128)
    assert [path.name for path in Path("tensorboard_logs").iterdir()] == ["compare_1"]
    assert read_checkpoint(Run.open("failed").checkpoint, "")[1]["counters"]["n_rollouts"] >= 2
    assert "User: " in Run.open("turns").evaluations()[-1]["samples"][0][1]
    assert done.stdout.count("See the curves") == 1


def test_two_shards_train_as_one_and_resume_as_any_number(model_of, task, cli, monkeypatch):
    cli(f"train --task {task} --train-blocks everything --eval-every 0 --steps 64 --out run")
    models = {family: model_of(family) for family in ("gpt2", "llama", "t5")}
    launched(*FSDP, two_shards.__file__, json.dumps(models), task)
    first, second = (torch.load(f"shards{rank}.pt", weights_only=False) for rank in (0, 1))

    for name, (algorithm, family, options) in two_shards.CASES.items():
        batch = joined([seen[name] for seen in (first, second)], 4 if algorithm is GRPO else 1)
        with monkeypatch.context() as patch:
            patch.setattr(Sampler, "complete", lambda *_, batch=batch, **__: batch)
            alone = two_processes.one_update(algorithm, models[family], **options).policy
        sharded = algorithm.load(name, device="cpu").policy
        torch.testing.assert_close(sharded.state_dict(), alone.state_dict(), atol=2e-5, rtol=0)
        exported = type(expected := alone.plain_model()).from_pretrained(f"{name}-model")
        torch.testing.assert_close(exported.state_dict(), expected.state_dict(), atol=2e-5, rtol=0)
    assert all(0.45 < seen["share"] < 0.55 for seen in (first, second))

    whole, halves = (safetensors.torch.load_file(Run.open(r).checkpoint) for r in ("whole", "run"))
    torch.testing.assert_close(whole, halves, atol=0, rtol=0)
    cli("train --resume run --steps 320")
    steps = read_checkpoint(Run.open("run").checkpoint, "optimizer")[0]["0/step"]
    assert steps == 5 * 2  # rollouts and minibatches: one optimiser saw them all
    cli("export run exported")


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable. Each is given as the prefix of a command."""
    names = [f"rlhf{os.getpid()}{side}" for side in "ab"]

    def ip(line):
        return subprocess.run(["ip", *line.split()], capture_output=True).returncode

    if not shutil.which("ip") or ip(f"netns add {names[0]}"):
        pytest.skip("network namespaces need iproute2 and root")
    steps = [f"netns add {names[1]}"]
    steps += [f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for number, name in enumerate(names, 1):
        steps += [f"-n {name} addr add 10.77.0.{number}/24 dev wire"]
        steps += [f"-n {name} link set {device} up" for device in ("wire", "lo")]
    try:
        assert not any(map(ip, steps))
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            ip(f"netns delete {name}")


def test_when_a_host_dies_the_other_says_so_and_the_run_resumes(hosts, task, cli):
    def start(rank):
        place = f"--num_machines 2 --machine_rank {rank} --main_process_ip 10.77.0.1"
        job = f"train --task {task} --eval-every 0 --checkpoint-every 64 --steps 1000000 --out run"
        command = [*LAUNCH, *FSDP, *place.split(), "--main_process_port", "29500", "--same_network"]
        path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
        with Path(f"host{rank}.log").open("w") as log:
            return subprocess.Popen(
                [*hosts[rank], *command, "-m", "collab_rlhf.experiments.cli", *job.split()],
                env=os.environ | ALONE | {"GLOO_SOCKET_IFNAME": "wire", "PYTHONPATH": path},
                stderr=log,
            )

    def kill(launcher):
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(launcher.pid)
            for process in [*parent.children(recursive=True), parent]:
                process.kill()
        launcher.wait()

    first, second = start(0), start(1)
    try:
        deadline = time.monotonic() + 200
        while not Path("run/checkpoint.safetensors").exists():
            assert first.poll() is None and time.monotonic() < deadline, Path(
                "host0.log"
            ).read_text()
            time.sleep(0.2)
        kill(second)
        assert first.wait(60) != 0
    finally:
        kill(first), kill(second)
    said = Path("host0.log").read_text()
    assert "Another process has stopped" in said and "train --resume run" in said, said

    step = read_checkpoint(Run.open("run").checkpoint, "")[1]["counters"]["num_timesteps"]
    cli(f"train --resume run --steps {step + 64}")
    steps = read_checkpoint(Run.open("run").checkpoint, "optimizer")[0]["0/step"]
    assert steps == (step // 64 + 1) * 2
