"""Tiny random-weight estimators, saved by transformers."""

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.checkpoints import scramble

LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def _depth():
    backbone = transformers.Dinov2Config(
        **LAYER | {"num_hidden_layers": 4}, image_size=56, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
    )
    sizes = {"reassemble_hidden_size": 16, "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8, "head_hidden_size": 8}
    model = scramble(
        transformers.DepthAnythingForDepthEstimation(
            transformers.DepthAnythingConfig(backbone_config=backbone, **sizes)
        ),
        1,
    )
    model.head.conv3.weight.abs_()  # Or its ReLU may leave nothing.
    return model


def _detector():
    backbone = transformers.SwinConfig(
        embed_dim=4, depths=[1] * 4, num_heads=[1] * 4, patch_size=16, out_indices=[2, 3, 4]
    )
    sizes = {
        "d_model": 32,
        "num_queries": 3,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_ffn_dim": 16,
        "decoder_ffn_dim": 16,
    }
    config = transformers.GroundingDinoConfig(
        backbone_config=backbone, text_config=LAYER | {"model_type": "bert", "vocab_size": 1100}, **sizes
    )
    return scramble(transformers.GroundingDinoForObjectDetection(config), 2)


def _tracker():
    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "blocks_per_stage": [1, 1, 1, 1],
        "embed_dim_per_stage": [8, 16, 32, 64],
    }
    backbone |= {"image_size": [128, 128], "global_attention_blocks": [], "window_size_per_stage": [8, 4, 4, 2]}
    vision = {
        "backbone_config": backbone,
        "backbone_channel_list": [64, 32, 16, 8],
        "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
    }
    config = transformers.Sam2VideoConfig(
        vision_config=vision,
        prompt_encoder_config={"image_size": 128},
        mask_decoder_config=transformers.Sam2VideoMaskDecoderConfig(mlp_dim=16),
        image_size=128,
        memory_attention_num_layers=1,
        memory_attention_feed_forward_hidden_size=16,
        memory_attention_rope_feat_sizes=[8, 8],
        memory_fuser_num_layers=1,
        num_maskmem=3,
        max_object_pointers_in_encoder=4,
    )
    model = scramble(transformers.Sam2VideoModel(config), 3)
    model.mask_decoder.pred_obj_score_head.proj_out.bias.fill_(10)  # Every object is in view.
    return model


def write_detector_tokenizer(folder):
    words = {"[UNK]": 100, "[CLS]": 101, "[SEP]": 102, ".": 1012, "car": 7, "tree": 8}
    tokenizer = Tokenizer(models.WordLevel(words, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 102), ("[CLS]", 101))
    tokenizer.save(str(folder / "tokenizer.json"))


def build_estimators(root):
    style = scramble(transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**LAYER, num_patches=4)), 4)
    made = {"depth": _depth(), "detector": _detector(), "tracker": _tracker(), "style": style}
    for name, model in made.items():
        model.save_pretrained(root / name)
    write_detector_tokenizer(root / "detector")
    return {name: str(root / name) for name in made}
