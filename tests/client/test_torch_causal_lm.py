"""`use_remote_loss` against the stock loss, on small models with random weights."""

import copy

import pytest

import lossd
from tests.optional import require_package

torch, transformers = require_package("torch"), require_package("transformers")
use_remote_loss = require_package("lossd.torch").use_remote_loss
assert_close = torch.testing.assert_close

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA_SIZES = {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "gpt2": {},
    "opt": {"ffn_dim": 8, "word_embed_proj_dim": 12},
    "llama": LLAMA_SIZES,
    "gemma2": LLAMA_SIZES | {"final_logit_softcapping": 0.5},
    "cohere": LLAMA_SIZES | {"logit_scale": 4.0},
    "granite": LLAMA_SIZES | {"logits_scaling": 0.25},
    "recurrent_gemma": LLAMA_SIZES | {"logits_soft_cap": 0.5, "lru_width": 16, "block_types": ["attention"]},
    "mixtral": LLAMA_SIZES | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def build_model(model_type="llama"):
    torch.manual_seed(0)
    token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 1)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **token_ids, **CONFIGS[model_type])
    return transformers.AutoModelForCausalLM.from_config(config).train()


def run_step(model, **keywords):
    """Returns the outputs and the gradients for a fixed batch."""
    torch.manual_seed(1)
    tokens = torch.randint(50, (3, 7))
    outputs = model(input_ids=tokens, labels=tokens.masked_fill(tokens < 10, -100), **keywords)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return outputs, torch.autograd.grad(outputs[0], parameters)


@pytest.mark.parametrize(
    "keywords",
    [{}, {"num_items_in_batch": torch.tensor(40)}, {"shift_labels": torch.arange(21).view(3, 7)}],
    ids=["mean", "num_items_in_batch", "shift_labels"],
)
@pytest.mark.parametrize("model_type", CONFIGS)
def test_loss_and_gradients_match_stock_model(local, model_type, keywords):
    model = build_model(model_type)
    state_names, (expected, expected_gradients) = list(model.state_dict()), run_step(model, **keywords)
    criterion = use_remote_loss(model, local)
    actual, gradients = run_step(model, **keywords)
    assert_close((actual.loss, gradients), (expected.loss, expected_gradients))
    assert actual.logits is None
    assert criterion.result.count > 0
    assert list(model.state_dict()) == state_names


@pytest.mark.parametrize(("model_type", "softcap"), [("cohere", None), ("granite", 0.3), ("gemma2", None)])
def test_options_apply_to_the_logits_of_the_model(local, model_type, softcap):
    model, tokens = build_model(model_type), torch.arange(21).view(3, 7)
    logits = model(tokens).logits[:, :-1].flatten(0, 1)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    expected = torch.nn.functional.cross_entropy(logits / 0.2, tokens[:, 1:].flatten(), ignore_index=3)
    use_remote_loss(model, local, temperature=0.2, softcap=softcap)
    assert_close(model(tokens, labels=tokens, ignore_index=3).loss, expected)


def test_conflicting_softcap_and_stale_head_are_rejected(local):
    model = build_model("gemma2")
    use_remote_loss(model, local, softcap=3.0)
    with pytest.raises(lossd.InvalidInput, match="caps its logits"):
        run_step(model)
    model = build_model()
    use_remote_loss(model, local, head=lossd.Linear(model.lm_head.weight))
    with pytest.raises(lossd.InvalidInput, match="trainable"):
        run_step(model)
    model.lm_head.requires_grad_(False).weight.mul_(2)
    with pytest.raises(lossd.InvalidInput, match="differs from the model"):
        run_step(model)


def test_evaluation_and_generation_are_unchanged(local):
    model, tokens = build_model(), torch.tensor([[3, 4, 5]])
    expected = model(tokens).logits
    criterion = use_remote_loss(model, local)
    assert_close(model(tokens).logits, expected)
    assert_close(model.eval()(tokens, labels=tokens).logits, expected)
    assert model.generate(tokens, max_new_tokens=1)[0, -1] == expected[0, -1].argmax()
    assert criterion.result is None


def test_second_call_replaces_options_and_can_cache_frozen_head(worker_client, recorded_results):
    model = build_model()
    model.lm_head.requires_grad_(False)
    expected, expected_gradients = run_step(model)
    use_remote_loss(model, worker_client, label_smoothing=0.5)
    use_remote_loss(model, worker_client, head=lossd.Linear(model.lm_head.weight))
    outputs, gradients = run_step(copy.deepcopy(model), return_dict=False)
    assert_close((outputs[0], gradients), (expected.loss, expected_gradients))
    assert [result.dzdw for result in recorded_results] == [None]


def test_unsupported_models_are_rejected(local):
    masked_model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))
    for model in (torch.nn.Linear(2, 2), masked_model):
        with pytest.raises(lossd.InvalidInput, match="Allowed: a causal language model"):
            use_remote_loss(model, local)
    model = build_model("cohere")
    model.logit_scale = 7.0
    use_remote_loss(model, local)
    with pytest.raises(lossd.InvalidInput, match="transforms its logits"):
        run_step(model)
    assert run_step(model.eval())[0].logits.shape == (3, 7, 50)


@pytest.mark.slow
def test_compiled_model_with_gradient_checkpointing(local):
    torch.compiler.reset()
    model = build_model()
    model.gradient_checkpointing_enable()
    expected, expected_gradients = run_step(model)
    use_remote_loss(model, local)
    compiled_model = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        actual, gradients = run_step(compiled_model)
        assert_close((actual.loss, gradients), (expected.loss, expected_gradients))


def test_softcap_is_recognized_under_autocast(local):
    model = build_model("gemma2")
    with torch.autocast("cpu", torch.bfloat16):
        expected = run_step(model)[0].loss
        use_remote_loss(model, local)
        assert_close(run_step(model)[0].loss, expected, rtol=2e-3, atol=0)
