"""Tiny random models that see or draw, and pictures for them."""

import json

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
    Idefics3Processor,
)
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from perstep.core import media

import tiny

CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}"
    "{% if m.content is string %}: {{ m.content }}{% else %}"
    "{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def picture(seed, size=(24, 20)):
    levels = np.random.default_rng(seed).integers(256, size=(2, 2, 3), dtype=np.uint8)
    return Image.fromarray(levels).resize(size, Image.Resampling.NEAREST)


def url(seed, size=(24, 20)):
    return media.embedded(picture(seed, size))


def shown(*items):
    """A user's message: a number is the picture of that seed."""
    parts = (
        media.part_of(url(item)) if isinstance(item, int) else {"type": "text", "text": item}
        for item in items
    )
    return {"role": "user", "content": list(parts)}


def save_vlm(folder, kind="idefics3"):
    tokenizer = tiny.tokenizer(CHAT)
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_special_tokens({"additional_special_tokens": ["<global-img>", *places]})
    images = Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=CHAT)
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    config = AutoConfig.for_model(
        kind,
        text_config=tiny.model(vocab_size=len(tokenizer)).config.to_dict(),
        vision_config=tower,
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=tiny.END,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    torch.nn.init.normal_(model.model.connector.modality_projection.proj.weight, std=0.3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def pipeline(kind, folder, **scheduling):
    """Return a stock pipeline, which is also saved in the folder."""
    import diffusers as d

    torch.manual_seed(0)
    blocks = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    if kind == "ddpm":
        downs, ups = ["DownBlock2D", "AttnDownBlock2D"], ["AttnUpBlock2D", "UpBlock2D"]
        unet = d.UNet2DModel(8, down_block_types=downs, up_block_types=ups, **blocks)
        made = d.DDIMPipeline(unet, d.DDIMScheduler(timestep_spacing="trailing", **scheduling))
    else:
        vae = d.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            shift_factor=0.1 if kind == "sd3" else None,
            **blocks,
        )
        made = (_sd3 if kind == "sd3" else _sd)(d, vae, _clip_tokenizer(folder), blocks)
    made.save_pretrained(folder)
    made.set_progress_bar_config(disable=True)
    return made


def _clip_tokenizer(folder):
    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz," for end in ("", "</w>")]
    vocabulary = {w: n for n, w in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    (files := folder / "words").mkdir(parents=True)
    (files / "vocab.json").write_text(json.dumps(vocabulary))
    (files / "merges.txt").write_text("#version: 0.2\n")
    return CLIPTokenizer.from_pretrained(files, model_max_length=24)


def _clip(kind):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8, "vocab_size": 60}
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return kind(CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **special))


def _sd(d, vae, tokenizer, blocks):
    unet = d.UNet2DConditionModel(
        4,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        cross_attention_dim=8,
        attention_head_dim=2,
        **blocks,
    )
    scheduler = d.DDIMScheduler(timestep_spacing="trailing", clip_sample=False, steps_offset=1)
    parts = vae, _clip(CLIPTextModel), tokenizer, unet, scheduler
    return d.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def _sd3(d, vae, tokenizer, blocks):
    transformer = d.SD3Transformer2DModel(
        sample_size=4,
        patch_size=1,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=4,
        num_attention_heads=2,
        joint_attention_dim=16,
        caption_projection_dim=8,
        pooled_projection_dim=16,
    )
    first, second = (_clip(CLIPTextModelWithProjection) for _ in range(2))
    parts = transformer, d.FlowMatchEulerDiscreteScheduler(shift=3.0), vae
    return d.StableDiffusion3Pipeline(*parts, first, tokenizer, second, tokenizer, None, None)


class Gallery:
    """Two pictures in a row, each one of two. The right word depends on the picture."""

    def reset(self, *, seed, options):
        self.left = [seed % 2, seed // 2 % 2]
        return [picture(self.left[0]), "go"], {"choices": ["left", "right"]}

    def step(self, action):
        reward = float(action == ["left", "right"][self.left.pop(0)])
        return (
            ["cat", picture(self.left[0])] if self.left else None,
            reward,
            not self.left,
            False,
            {},
        )
