"""The Models tab and the pickers that it fills, in a real browser."""

from playwright.sync_api import expect

from tests.support.hub import TOKEN


def test_a_gated_download_is_cancelled_resumed_and_removed_and_a_folder_fills_the_pickers(
    page, server, hub, yue2, tmp_path
):
    song, message = page.locator("#catalogue .card", has_text="YuE2 3B"), page.locator("#models-message")

    def click(name, within=page):
        within.get_by_role("button", name=name, exact=True).click()

    for name in ("YuE2-3B", "YuE2-Vae"):
        hub.serve_folder(f"m-a-p/{name}", yue2.folder.parent / name)
    hub.gated, hub.spoil = {"m-a-p/YuE2-3B"}, hub.trickle
    page.get_by_role("tab", name="Models").click()
    expect(song).to_contain_text("7.8 GB · not on disk")
    expect(song).to_contain_text("non-commercial")
    click("Download", song)
    expect(song).to_contain_text("m-a-p/YuE2-3B is gated")
    page.get_by_text("Gated models", exact=True).click()
    for token, answer in (("hf_revoked", "did not accept"), (TOKEN, "is saved")):
        page.locator("#token input").fill(token)
        click("Save token")
        expect(message).to_contain_text(answer)
    click("Download", song)
    expect(page.locator("#downloads")).to_contain_text("left")
    click("Cancel", page.locator("#downloads"))
    click("Resume", song)

    folder = tmp_path / "我的 models"
    for name in ("loras/ink.safetensors", "vae/other.safetensors"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("not weights")
    page.locator("#folder input").fill(f'"{folder}"')
    click("Add")
    expect(message).to_have_text("Found 2 weight files.")
    (folder / "loras/new.safetensors").touch()
    click("Rescan")
    expect(message).to_have_text("Found 3 weight files.")

    page.goto("about:blank")
    hub.spoil = bytes
    page.goto(server.address)
    page.get_by_text("LoRAs", exact=True).click()
    expect(page.locator("#verdict")).to_contain_text("GiB")
    page.get_by_label("LoRA 1").click()
    expect(page.get_by_role("option")).to_contain_text(["None", "ink.safetensors (我的 models/loras)", "new"])
    expect(page.get_by_role("option")).to_have_count(3)
    page.get_by_role("option", name="ink").click()
    expect(page.locator("#video-verdict")).to_contain_text(str(folder / "loras/ink.safetensors"))

    page.get_by_role("tab", name="Models").click()
    expect(song).to_contain_text("GB · on disk")
    assert max(hub.starts) > 50_000
    page.once("dialog", lambda dialog: dialog.accept())
    click("Remove", song)
    expect(song).to_contain_text("not on disk")
    click("Stop using")
    expect(page.locator("#catalogue")).not_to_contain_text(folder.name)
