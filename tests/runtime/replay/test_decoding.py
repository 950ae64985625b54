"""A step of a real decoder, with its cache and its sampling in the graph, is replayed."""

import inspect

import pytest
import torch

from tests import graph_stand_in
from tests.harness import DEVICE

TOKENS = 20  # a call's results on the CPU take turns among some addresses, which each need a graph or a copy
SMALL = {
    **{"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1},
    **{"num_attention_heads": 4, "num_key_value_heads": 2},
}
MODELS = {
    "dense": ("LlamaForCausalLM", SMALL),
    "experts": ("MixtralForCausalLM", SMALL | {"num_local_experts": 4, "experts_implementation": "grouped_mm"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_sampled_tokens_have_eagers_logits(name, monkeypatch):
    transformers = pytest.importorskip("transformers")
    class_name, settings = MODELS[name]
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**settings)).eval().to(DEVICE)
    ours, eagers = (transformers.StaticCache(model.config, TOKENS) for _ in range(2))
    for cache in (ours, eagers):
        cache.early_initialization(1, 2, 8, torch.float32, torch.device(DEVICE))
    argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def step(token, position, cache):
        logits = model(token, position_ids=position, use_cache=True, **{argument: cache}).logits[:, -1]
        best, candidates = logits.topk(5)
        return candidates.gather(-1, torch.multinomial(best.softmax(-1), 1)), logits

    run = torch.compile(step, backend="torchfuser", fullgraph=True)
    token, position = torch.zeros(2, 1, 1, dtype=torch.int64, device=DEVICE)
    token, replayed = token.clone(), []
    with graph_stand_in.watching(monkeypatch) as graphs, torch.no_grad():
        for _ in range(TOKENS):
            drawn, logits = run(token, position, ours)
            want = step(token, position, eagers)[1]
            torch.testing.assert_close(logits, want)
            assert drawn.item() in want.topk(5).indices
            token.copy_(drawn)
            position += 1
            replayed.append(graphs.replayed)
    assert len(set(replayed[-8:])) >= 6
