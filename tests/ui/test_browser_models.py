"""The Models tab, and the pickers and the LoRA library that it fills, in a real browser."""

import json

from PIL import Image
from playwright.sync_api import expect

from tests.support.files import write_header_only
from tests.support.hub import TOKEN


def test_a_gated_download_is_cancelled_resumed_and_removed(app, hub, yue2):
    song = app.page.get_by_role("article", name="YuE2 3B")
    for name in ("YuE2-3B", "YuE2-Vae"):
        hub.serve_folder(f"m-a-p/{name}", yue2.folder.parent / name)
    hub.gated = {"m-a-p/YuE2-3B"}
    hub.spoil = hub.trickle
    app.tab("Models")
    expect(song).to_contain_text("7.8 GB · not on disk")
    expect(song).to_contain_text("non-commercial")
    app.click("Download", song)
    expect(song).to_contain_text("m-a-p/YuE2-3B is gated")
    for token, answer in (("hf_revoked", "did not accept"), (TOKEN, "is saved")):
        app.field("Hugging Face token").fill(token)
        app.click("Save token")
        expect(app.notices).to_contain_text(answer)
    app.click("Download", song)
    expect(song).to_contain_text("left")
    app.click("Cancel", song)
    app.click("Resume", song)

    app.page.goto("about:blank")
    hub.spoil = bytes
    app.open()
    expect(song).to_contain_text("GB · on disk")
    assert max(hub.starts) > 50_000
    app.click("Remove", song)
    app.click("Remove", app.dialog)
    expect(song).to_contain_text("not on disk")


def lora(path, hidden_size=5120, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    module = "diffusion_model.blocks.0.self_attn.q"
    shapes = {f"{module}.lora_A.weight": (8, hidden_size), f"{module}.lora_B.weight": (hidden_size, 8)}
    return write_header_only(path, shapes, metadata=metadata or None)


def test_a_folder_fills_the_lora_library_and_says_what_it_cannot_use(idle, studio, tmp_path):
    page = idle.page
    folder = tmp_path / "我的 models"
    pair = [
        lora(folder / f"loras/orbit_{expert}_noise.safetensors", **{"modelspec.trigger_phrase": "<b>0rb1t"})
        for expert in ("high", "low")
    ]
    Image.new("RGB", (32, 32)).save(pair[0].with_suffix(".png"))
    (folder / "loras/notes.safetensors").write_text("not weights")
    idle.tab("Models")
    idle.field("Folder of weights").fill(f'"{folder}"')
    idle.click("Add")
    expect(idle.notices).to_contain_text("Found 3 weight files.")
    lora(folder / "loras/Éléphant.safetensors", hidden_size=3072)
    idle.click("Rescan")
    expect(idle.notices).to_contain_text("Found 4 weight files.")
    idle.unfold("Files that cannot be used")
    expect(page.locator("#folders li")).to_contain_text(["notes.safetensors"])

    idle.tab("Image / Video")
    idle.fill(prompt="a fox")
    idle.unfold("LoRAs")
    idle.click("Add a LoRA")
    entries = idle.dialog.locator(".lora")
    expect(entries).to_have_count(1)
    expect(entries.locator("img")).to_have_js_property("naturalWidth", 32)
    idle.click("Use", entries)
    idle.field("Also those for other models").check()
    idle.field("Search names and trigger words").fill("elephant")
    expect(entries).to_contain_text(["5B"])
    expect(idle.button("Use", entries)).to_be_disabled()
    idle.click("Close")
    idle.click("<b>0rb1t")
    idle.field("Strength, low noise").fill("0,5")
    request = studio.queue.get(idle.press()).request
    assert request["prompt"] == "a fox <b>0rb1t"
    assert [(item["path"], item["strength"]) for item in request["loras"]] == [(str(pair[0]), 1), (str(pair[1]), 0.5)]

    idle.tab("Models")
    idle.click("Stop using")
    expect(page.locator("#folders")).not_to_contain_text(folder.name)
    assert json.loads(studio.home.models.read_text("utf-8"))["folders"] == {}
