"""Tiny random models, and a tokenizer that is trained on the spot."""

from copy import deepcopy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from perstep.core.settings import ModelSettings
from perstep.engine.core import Engine
from perstep.engine.network import Network

VOCABULARY = 360
END = 2
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 3, "num_experts": 3, "num_experts_per_tok": 2}
GRANITE = {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0}
GRANITE_4 = GRANITE | {
    "layer_types": ["attention", "attention"],
    "position_embedding_type": "rope",
    "shared_intermediate_size": 24,
    "residual_multiplier": 0.5,
    "mamba_n_heads": 4,
}

MAMBA = {"mamba_d_state": 8, "mamba_chunk_size": 4}
DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "initializer_range": 0.05,  # at 0.1, the stock gradient is itself 1e-5 off that in float64
}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED |= {"n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
LATENT |= {"num_key_value_heads": 4, "v_head_dim": 6}
CONV = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}

# Every architecture that takes the tree, with whatever makes it differ turned on.
TREE = {
    "cohere": {"logit_scale": 0.3},
    "deepseek_v2": ROUTED | LATENT | {"first_k_dense_replace": 1, "q_lora_rank": None},
    "deepseek_v3": ROUTED | LATENT | {"first_k_dense_replace": 1},
    "gemma": {},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOWS,
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 4,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "enable_moe_block": True,
        "num_experts": 3,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "final_logit_softcapping": 2.0,
        "use_bidirectional_attention": "vision",
        "initializer_range": 0.03,  # its scores are not scaled down, which magnifies rounding
    },
    "glm4": {},
    "glm4_moe": ROUTED | {"use_qk_norm": True},
    "glm4_moe_lite": ROUTED | LATENT | {"v_head_dim": 16},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_oss": WINDOWS | EXPERTS,
    "granite": GRANITE,
    "granitemoehybrid": GRANITE_4
    | MAMBA
    | {"layer_types": ["mamba", "attention", "mamba"], "num_hidden_layers": 3}
    | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "lfm2": CONV,
    "lfm2_moe": CONV | QWEN_EXPERTS | {"num_dense_layers": 1},
    "llama": {},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 512.0,
            "original_max_position_embeddings": 4,
            "llama_4_scaling_beta": 0.5,
        }
    },
    "mistral": {"sliding_window": 3},
    "mixtral": EXPERTS | {"sliding_window": 5},
    "nemotron_h": ROUTED
    | {"layers_block_type": ["mamba", "mlp", "attention", "mamba", "moe"], "num_hidden_layers": 5}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8}
    | {"chunk_size": 4, "moe_shared_expert_intermediate_size": 16},
    "olmo2": {},
    "phi3": {"sliding_window": 5},
    "qwen2": WINDOWS | {"use_sliding_window": True},
    "qwen3": WINDOWS | {"use_sliding_window": True},
    "qwen3_moe": EXPERTS
    | {"moe_intermediate_size": 16, "use_sliding_window": True, "sliding_window": 4},
    "qwen3_5_moe_text": DELTA | QWEN_EXPERTS,
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | QWEN_EXPERTS,
    "smollm3": WINDOWS | {"use_sliding_window": True, "no_rope_layer_interval": 2},
}

# Those that a tree gets wrong without any error, or has not been tested on.
FLAT = {
    "mamba": ("mamba", {"state_size": 4}),
    "no-cache": ("openai-gpt", {}),
    "opt": (
        "opt",
        {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.1, "enable_bias": False},
    ),
    "llama4-chunked": (
        "llama4_text",
        {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "num_local_experts": 2},
    ),
    "longrope": (
        "phi3",
        {
            "original_max_position_embeddings": 8,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 10000.0,
                "short_factor": [1.0] * 4,
                "long_factor": [4.0] * 4,
            },
        },
    ),
    "dynamic-rope": (
        "llama",
        {
            "max_position_embeddings": 8,
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0},
        },
    ),
}

# Language models inside a wrapper: its kind, its own settings, and the text model with its changes.
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2}
_GEMMA_3 = {
    "vision_config": _TOWER | {"image_size": 28, "patch_size": 14},
    "mm_tokens_per_image": 4,
}
_GEMMA_4 = {"vision_config": _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 8}}
_GEMMA_4 |= {"image_token_id": 9}  # which it reads as padding
_PIXTRAL = {"vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 28}}
_QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN = {"vision_config": _QWEN | {"out_hidden_size": 32, "num_position_embeddings": 4}}
WRAPPED = {
    "gemma3": ("gemma3", _GEMMA_3, "gemma3_text", WINDOWS | {"final_logit_softcapping": 2.0}),
    "gemma4": ("gemma4", _GEMMA_4, "gemma4_text", TREE["gemma4_text"]),
    "mistral3": ("mistral3", _PIXTRAL, "mistral", TREE["mistral"]),
    "ministral3": ("mistral3", _PIXTRAL, "ministral3", TREE["ministral3"]),
    "qwen3.5": ("qwen3_5", _QWEN, "qwen3_5_text", DELTA),
    "qwen3.5-moe": ("qwen3_5_moe", _QWEN, "qwen3_5_moe_text", DELTA | QWEN_EXPERTS),
    "llava": ("llava", {"vision_config": _GEMMA_3["vision_config"]}, "llama", {}),
}


def model(kind="llama", attention="eager", **changes):
    """The same weights every time, large enough for a wrong mask to show."""
    config = _config(kind, changes)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def wrapped(case):
    kind, own, text, changes = deepcopy(WRAPPED[case])
    config = AutoConfig.for_model(kind, text_config=_config(text, changes), **own)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def _config(kind, changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
    }
    special = {"pad_token_id": END, "bos_token_id": 1, "eos_token_id": END}
    return AutoConfig.for_model(kind, **sizes | special | changes)


def tokenizer(template=CHAT):
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()),
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        bos_token="<|im_start|>",
        chat_template=template,
    )


def engine(of=None, template=CHAT, **settings):
    return Engine(Network(of or model()), tokenizer(template), ModelSettings(**settings))


def save(folder, of=None):
    (of or model()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def stock_logprobs(stock, context, action, allowed=None, temperature=1.0):
    """The independent truth: one whole sequence through stock `transformers`."""
    logits = stock(torch.tensor([[*context, *action]]), use_cache=False).logits[0]
    return logprobs_in(logits, context, action, allowed, temperature)


def logprobs_in(logits, context, action, allowed=None, temperature=1.0):
    """The action's log-probs, from the logits at every place of its sequence."""
    logits = logits[len(context) - 1 : -1].float() / temperature
    if allowed:
        banned = torch.tensor([[i not in ids for i in range(logits.shape[1])] for ids in allowed])
        logits = logits.masked_fill(banned, -torch.inf)
    return logits.log_softmax(-1)[range(len(action)), list(action)]


@cache
def _trained():
    text = (
        "cat ca go left right up down system user assistant the room is at degrees heat cool "
        "pick one number hole goal none yes no answer tool call name arguments response"
    )
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    trained.train_from_iterator([text, *text.split(), *["cat", "ca", "left", "right"] * 9], trainer)
    return trained.to_str()
