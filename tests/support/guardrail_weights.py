"""Tiny stand-ins for the files that the real `cosmos_guardrail` package reads, with answers that are known."""

import io
import zipfile

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from backends.adapters.components.guardrail import DOWNLOADS

UNSAFE_WORD = "weapon"
BAFFLING_WORD = "riddle"
"""A prompt that ends in the first is judged unsafe. For the second the language model gives no verdict."""
PUNKT_FILES = ("abbrev_types.txt", "collocations.tab", "ortho_context.tab", "sent_starters.txt")


def serve_guardrail(hub, folder):
    """Puts both repositories on a served hub. NVIDIA's is gated."""
    nvidia, qwen = (download.repo for download in DOWNLOADS)
    files = _blocklist() | {"face_blur_filter/Resnet50_Final.pth": _face_detector(), "unused/large.bin": b"large"}
    hub.files |= {(nvidia, name): content for name, content in files.items()}
    hub.gated.add(nvidia)
    _save_language_model(folder)
    hub.serve_folder(qwen, folder)


def _blocklist():
    files = {"custom/words": "darn\n", "whitelist/words": "fox\n", "exact_match/words": "bleeding\n"}
    files |= {f"nltk_data/tokenizers/punkt_tab/english/{name}": "" for name in PUNKT_FILES}
    wordnet = {"lexnames": "00 noun.all 1\n", "index.sense": ""}
    for kind in ("noun", "verb", "adj", "adv"):
        wordnet |= dict.fromkeys((f"index.{kind}", f"data.{kind}", f"{kind}.exc"), "")
    files |= {f"nltk_data/corpora/wordnet/{name}": text for name, text in wordnet.items()}
    return {f"blocklist/{name}": text.encode() for name, text in files.items()}


def _face_detector():
    """Only its heads, which see a face in every box. As in the real file, the tensors say that they are on a GPU."""
    heads = {}
    for level in range(3):
        heads[f"module.ClassHead.{level}.conv1x1.weight"] = torch.zeros(4, 256, 1, 1)
        heads[f"module.ClassHead.{level}.conv1x1.bias"] = torch.tensor([-9.0, 9.0] * 2) * (1 if level == 1 else -1)
        heads[f"module.BboxHead.{level}.conv1x1.weight"] = torch.zeros(8, 256, 1, 1)
        heads[f"module.BboxHead.{level}.conv1x1.bias"] = torch.zeros(8)
    saved, moved = io.BytesIO(), io.BytesIO()
    torch.save(heads, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(moved, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("data.pkl"):
                assert b"X\x03\0\0\0cpu" in content
                content = content.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")
            target.writestr(name, content)
    return moved.getvalue()


def _save_language_model(folder):
    """Its layer adds nothing, so each token follows from the one before."""
    after = {"<unk>": "Safety: Safe", UNSAFE_WORD: "Safety: Unsafe", BAFFLING_WORD: "<end>"}
    after |= dict.fromkeys(("Safety: Safe", "Safety: Unsafe", "<end>"), "<end>")
    ids = {word: number for number, word in enumerate(after)}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "num_attention_heads": 1}
    sizes |= {"num_key_value_heads": 1, "num_hidden_layers": 1, "vocab_size": len(ids)}
    model = Qwen3ForCausalLM(Qwen3Config(**sizes, eos_token_id=ids["<end>"])).requires_grad_(False)
    for parameter in (*model.model.layers.parameters(), model.lm_head.weight):
        parameter.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(len(ids), 8))
    for word, following in after.items():
        model.lm_head.weight[ids[following], ids[word]] = 1
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel(ids, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=template).save_pretrained(folder)
