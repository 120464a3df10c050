import pytest

from hpcopt.errors import InputError
from hpcopt.families.config import LIMITS
from hpcopt.families.hf_config import read_spec
from hpcopt.model.layers.rope import Rope
from tests.support.mixtures import MIXTURES
from tests.support.runs import small_config
from tests.support.specimens import GEMMA4, SPECIMENS

DEEPSEEK = MIXTURES["deepseek_v3"]
BY_KEY = {"linear": SPECIMENS["qwen3.5"], "hidden_size_per": GEMMA4} | dict.fromkeys(
    ("q", "v_", "kv_", "n_"), DEEPSEEK
)


def having(key):
    """A config of a family that reads it."""
    return next((config for start, config in BY_KEY.items() if key.startswith(start)), {})


def spec(family="llama", **changes):
    return read_spec(small_config(family, **changes), "config.json")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "falcon"}, "'falcon', and hpcopt trains .*Gemma2"),
        ({"model_type": "deepseek_v32", "index_topk": 2048}, "sparse attention with an indexer"),
        ({"model_type": "llama4", "text_config": {"attention_chunk_size": 8192}}, "chunked attention"),
        (DEEPSEEK | {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        (DEEPSEEK | {"v_head_dim": 18}, "v_head_dim at most"),
        (DEEPSEEK | {"num_key_value_heads": 2}, "a KV head for each head"),
        (DEEPSEEK | {"n_group": 5}, r"n_group \(5\) must divide its 12 experts"),
        (DEEPSEEK | {"n_group": 6, "topk_group": 1}, "must hold the 3 picks"),
        (GEMMA4 | {"num_kv_shared_layers": 3}, "none to borrow from"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "must be causal"),
        (GEMMA4 | {"per_layer_config": {"1": {"sliding_window": 3}}}, "may only give layers"),
        (GEMMA4 | {"per_layer_config": {"1": {"head_dim": 4}}, "num_kv_shared_layers": 2}, "the same heads"),
        (GEMMA4 | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 9}, "fewer tokens"),
        ({"family": "gemma2", "hidden_activation": "gelu"}, "hidden_activation is 'gelu'"),
        ({"family": "gemma3_text", "use_bidirectional_attention": True}, "must be causal"),
        ({"family": "gemma3_text", "attn_logit_softcapping": 5.0}, "transformers ignores"),
        ({"family": "olmo3", "rope_parameters": {"rope_theta": 1e4}}, "a table each"),
        ({"family": "phi3", "partial_rotary_factor": 0.4}, "turns 3 of 8"),
        ({"family": "phi3", "rope_scaling": {"type": "su", "short_factor": [1]}}, "short_factor must list 4"),
        ({"family": "smollm3", "no_rope_layers": [1, 0]}, "each of 3 layers"),
        ({"model_type": None}, "model_type is None"),
        ({"num_local_experts": 8}, "llama.*experts"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config is of gptq"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}},
            r"compressed-tensors \(pack-quantized\)",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_theta": 1}, "above 1"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e4}}}, "one flat table"),
        ({"rope_scaling": {"type": "linear"}}, "no factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["linear_attention"] * 3}, "linear_attention"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"head_dim": 7}, "even"),
        ({"hidden_size": "40"}, "hidden_size is '40'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is 1000000000000.* 1 to 1,024"),
        ({"num_hidden_layers": 1025}, "num_hidden_layers is 1025"),
        ({"rope_theta": 10**400}, r"rope_theta is 10+\.\.\.0+; .* to 1e\+30"),
        ({"rope_scaling": {"type": "linear", "factor": 1e-300}}, "factor is 1e-300"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ({"max_position_embeddings": 2**31}, "max_position_embeddings is 2147483648"),
        *((having(key) | {key: most + 1}, f"{key} is {most + 1}") for key, most in LIMITS.items()),
        (
            {"hidden_size": 2**17, "intermediate_size": 2**20, "num_hidden_layers": 30},
            "at most 10,000,000,000,000",
        ),
        ({"vocab_size": None}, "no vocab_size"),
        ({"tie_word_embeddings": "false"}, "true or false"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(changes, named):
    with pytest.raises(InputError, match=f"config.json: .*{named}"):
        spec(**changes)


def test_a_key_of_another_family_is_ignored_as_in_transformers():
    assert spec(resid_pdrop=0.1, router_jitter_noise=0.1) == spec()


def test_rope_theta_wherever_it_stands():
    def rope(**changes):
        return spec(**changes).stack[0].attentions[0].rope

    assert rope() == Rope(1e4)
    assert rope(rope_theta=500000, rope_scaling=None) == Rope(5e5)
    assert rope(rope_parameters={"rope_theta": 1000000, "rope_type": "default"}) == Rope(1e6)
    assert rope(rope_theta=5.0, rope_scaling={"type": "linear", "factor": 2}) == Rope(5.0, "linear", 2.0)


def test_absent_heads_follow_the_others():
    found = spec(num_key_value_heads=None, head_dim=None, hidden_size=48)
    assert (found.kv_heads, found.head_dim) == (8, 6)


def test_windows():
    assert spec("mistral").windows == (9, 9, 9)
    assert spec("llama", sliding_window=9).windows == (0, 0, 0)
    assert spec("qwen2", sliding_window=9, use_sliding_window=False, max_window_layers=0).windows == (0, 0, 0)
    assert spec("qwen2", sliding_window=9, use_sliding_window=True, max_window_layers=1).windows == (0, 9, 9)


@pytest.mark.parametrize(
    ("changes", "first"),
    [
        ({}, None),
        ({"num_hidden_layers": 4}, ("layers", 4, 3)),
        ({"rms_norm_eps": 1e-5}, ("norm_eps", 1e-5, 1e-6)),
        ({"rope_theta": 5.0}, ("rope", Rope(5.0), Rope())),
        ({"sliding_window": 5}, ("window", 5, 9)),
    ],
)
def test_a_difference_between_two_models_is_named_however_deep_it_lies(changes, first):
    changed, plain = spec("mistral", **changes), spec("mistral")
    assert next(changed.differences(plain), None) == first
    assert (changed == plain) == (first is None)
