"""Tiny random models, and a tokenizer that is trained on the spot."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from perstep.engine.core import Engine
from perstep.engine.network import Network
from perstep.settings import ModelSettings

VOCABULARY = 360
END = 2
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 3, "num_experts": 3, "num_experts_per_tok": 2}

# Every architecture that takes the tree, with whatever makes it differ turned on.
TREE = {
    "cohere": {"logit_scale": 0.3},
    "gemma": {},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOWS,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_oss": WINDOWS | EXPERTS,
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0},
    "llama": {},
    "mistral": {"sliding_window": 3},
    "mixtral": EXPERTS | {"sliding_window": 5},
    "olmo2": {},
    "phi3": {"sliding_window": 5},
    "qwen2": WINDOWS | {"use_sliding_window": True},
    "qwen3": WINDOWS | {"use_sliding_window": True},
    "qwen3_moe": EXPERTS
    | {"moe_intermediate_size": 16, "use_sliding_window": True, "sliding_window": 4},
    "smollm3": WINDOWS | {"use_sliding_window": True, "no_rope_layer_interval": 2},
}

# Those that a tree gets wrong without any error.
FLAT = {
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "qwen3.5": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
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


def model(kind="llama", attention="eager", **changes):
    """The same weights every time, large enough for a wrong mask to show."""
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
    config = AutoConfig.for_model(kind, **sizes | special | changes)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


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
