"""From a form to a request and back, and the words of its messages, for every model that a tab lists."""

import re

import pytest

from backends.adapters import ADAPTERS, MODELS, parse_request
from backends.adapters.description import described
from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput
from backends.jobs.queue.search import Filter, tab_of
from backends.jobs.queue.studio import Studio
from backends.media.video import write_frames
from backends.store.home import Home
from backends.store.user_presets import TABS
from tests.support.jobs import FIVE_B, T2V
from tests.support.page import add_job
from tests.support.transfer import moving_blocks
from ui.web.calls import asking, settings
from ui.web.forms.form import Form
from ui.web.forms.offers import all_fields, form_fields, offers_of
from ui.web.forms.restoring import draft_of
from ui.web.forms.state import Draft, Settings
from ui.web.forms.values import split_list
from ui.web.forms.words import Words
from ui.wording import time_text

OFFERS = [offer for tab in TABS for offer in offers_of(tab)]
FILE_WIDGETS = ("picture", "clip", "sound", "file", "folder", "weights", "lora")
SET_ELSEWHERE = {"model", "speed"}
EIGHT_GB = Settings(preset="8gb")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return str(write_frames(moving_blocks(9), tmp_path_factory.mktemp("clip"), "h264", 30))


def sample_of(field, folder):
    """A valid value that is not the field's default."""
    if field.children:
        parts = {each.name: sample_of(each, folder) for each in field.children if each.widget != "hidden"}
        return [parts] if field.widget == "list" else parts
    if field.widget in FILE_WIDGETS:
        return str(folder / f"{field.name}.bin")
    if field.widget in ("text", "line", "score"):
        return "words"
    if field.choices:
        return next((choice for choice in field.choices if choice != field.default), field.default)
    limits = field.limits
    number = limits.get("ge", 0) + 2 if limits.get("le", 99) > 2 else 0.5
    return {"switch": not field.default, "numbers": [0.5]}.get(field.widget, number)


def controls_in(nodes):
    for node in nodes:
        yield node["path"]
        yield from controls_in([*node.get("children", ()), *(each for item in node.get("items", ()) for each in item)])


def paths_in(value, prefix=""):
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, inner in parts:
        if name != "distortion":
            yield f"{prefix}{name}"
            yield from paths_in(inner, f"{prefix}{name}.")


@pytest.mark.parametrize("offer", OFFERS, ids=lambda offer: f"{offer.tab}-{offer.model}")
def test_every_field_that_is_sent_has_a_control_and_survives_a_round_trip(studio, offer, tmp_path):
    fields = (each for each in form_fields(offer.tab, offer.model) if each.widget != "hidden")
    draft = Draft(tab=offer.tab, model=offer.model, fields={each.name: sample_of(each, tmp_path) for each in fields})
    sent = Form(studio, draft, EIGHT_GB).request()
    shown = set(controls_in(asking.form(studio, draft, EIGHT_GB)["fields"]))
    unseen = {path for path in paths_in(sent) if path not in shown and not path.rpartition(".")[2].isdecimal()}
    assert {path for path in unseen if described(all_fields(offer.model), path)[-1].widget != "hidden"} <= SET_ELSEWHERE
    assert len(sent) > 4

    request = parse_request(sent, tmp_path).model_dump(mode="json")
    assert tab_of(request) == offer.tab
    again = Form(studio, draft_of(request), EIGHT_GB).request()
    assert parse_request(again, tmp_path).model_dump(mode="json") == request


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda adapter: next(iter(adapter.models)))
def test_every_field_of_a_family_has_a_control_in_some_tab(adapter):
    offered = {each.name for offer in adapter.offers for each in form_fields(offer.tab, offer.model)}
    assert adapter.request_type.model_fields.keys() - offered == SET_ELSEWHERE


def file_fields(fields, prefix=()):
    for each in fields:
        if each.children:
            yield from file_fields(each.children, (*prefix, each))
        elif each.widget in FILE_WIDGETS:
            yield (*prefix, each)


@pytest.mark.parametrize("model", MODELS)
def test_no_described_file_field_leads_a_visitor_out_of_their_folders(model, tmp_path):
    studio = Studio(Home(tmp_path / "home"), MemoryOptions(), is_remote=True)
    chains = list(file_fields(all_fields(model)))
    assert len(chains) > 3
    for chain in chains:
        value = str(tmp_path / "private.safetensors")
        for field in reversed(chain):
            value = {field.name: [value] if field.widget == "list" else value}
        with pytest.raises(BadInput, match="not open to a shared page"):
            studio.parse({"model": model} | value)


@pytest.mark.parametrize(
    ("choices", "size"),
    [
        ({}, (832, 480, 81)),
        ({"shape": "9:16", "seconds": "2"}, (480, 832, 33)),
        ({"shape": "1:1", "size": "720p", "is_still": True}, (960, 960, 1)),
        ({"size": "720p", "fields": {"fps": "8,0", "width": "640"}, "seconds": "1,5"}, (640, 720, 13)),
    ],
)
def test_shape_size_and_seconds_become_pixels_and_frames(studio, choices, size):
    request = Form(studio, Draft(tab="video", model=T2V, **choices), EIGHT_GB).request()
    assert tuple(request[name] for name in ("width", "height", "frames")) == size


@pytest.mark.parametrize(
    ("model", "fields", "fps"),
    [
        (FIVE_B, {}, 30),
        (T2V, {}, 15),
        (T2V, {"fps": "10"}, 10),
        ("cosmos3-nano", {}, 24),
        ("cosmos3-nano", {"join": True}, 30),
        ("cosmos3-nano", {"actions": {"mode": "policy", "domain": "bridge_orig_lerobot"}}, 5),
        ("cosmos3-nano", {"actions": {"camera_path": "left"}}, 30),
    ],
)
def test_seconds_are_counted_at_the_rate_that_the_job_will_have(studio, clip, model, fields, fps):
    draft = Draft(tab="video", model=model, seconds="4", fields={"prompt": "a fox", "video": clip} | fields)
    filled = asking.verdict(studio, draft, EIGHT_GB)["filled"]
    assert (filled["fps"], filled["frames"]) == (fps, 4 * fps + 1)


def test_what_a_file_of_actions_settles_is_neither_offered_nor_sent(studio, clip):
    fields = {"video": clip, "actions": {"file": "actions.csv"}}
    draft = Draft(tab="video", model="cosmos3-nano", seconds="4", shape="1:1", size="720p", fields=fields)
    assert not Form(studio, draft, EIGHT_GB).request().keys() & {"width", "height", "frames"}
    sizing = asking.form(studio, draft, EIGHT_GB)["sizing"]
    assert (sizing["shapes"], sizing["sizes"], sizing["hasSeconds"]) == ([], [], False)


def test_a_saved_preset_brings_back_an_image_and_all_that_shapes_it(studio):
    fields = {"prompt": "mine", "guidance": "2,5", "loras": [{"path": "ink.safetensors", "strength": "0.5"}]}
    draft = Draft(tab="video", model=FIVE_B, fields=fields, is_still=True, shape="1:1")
    restyling = Draft(tab="transfer", model="cosmos3-nano", fields={"controls": {"edge": None, "depth": {}}})
    saved = settings.save_preset(studio, "Stills", [draft, restyling], EIGHT_GB)["presets"][-1]
    for before in (draft, restyling):
        after = Form(studio, Draft(**saved["drafts"][before.tab]), Settings(preset="stills")).request()
        assert after | {"prompt": ""} == Form(studio, before, EIGHT_GB).request() | {"prompt": ""}
        assert not after.get("prompt")
    as_video = Draft(**saved["drafts"]["video"] | {"is_still": False})
    assert "frames" not in Form(studio, as_video, Settings(preset="stills")).request()


def test_with_no_gpu_a_preset_shows_its_cards_time_beside_this_machines(tmp_path, cards):
    studio = Studio(Home(tmp_path), MemoryOptions(device="cpu"))
    verdict = asking.verdict(studio, Draft(tab="video", model=T2V, fields={"prompt": "a fox"}), EIGHT_GB)
    assert re.fullmatch(r"about \d+ min on an 8 GB card", verdict["time"])
    assert re.fullmatch(r"On this machine's CPU: about [\d.]+ (h|days)\.", verdict["elsewhere"])


@pytest.mark.parametrize(
    ("draft", "tone", "said"),
    [
        ({"fields": {"shots": [{"prompt": "a fox"}, {}]}}, "waiting", "Write each shot's prompt"),
        ({"fields": {"prompt": "a fox"}, "seconds": "300"}, "bad", "Make it 60 shots"),
        (
            {"fields": {"prompt": "a"}, "seconds": "900"},
            "bad",
            "One clip can be at most 255 seconds long. Ask for fewer.",
        ),
        ({"tab": "transfer", "model": "finish", "fields": {"video": "a.mp4"}}, "waiting", "Choose what to do"),
    ],
)
def test_the_verdict_asks_for_what_is_lacking_or_offers_the_cure(studio, draft, tone, said):
    verdict = asking.verdict(studio, Draft(**{"tab": "video", "model": T2V} | draft), EIGHT_GB)
    assert verdict["tone"] == tone
    assert said in (verdict["headline"], verdict["text"], *(cure["label"] for cure in verdict["cures"]))


def test_the_last_visits_settings_hold_until_the_flags_change(studio):
    def opened_with(**flags):
        started = Studio(studio.home, MemoryOptions(**flags))
        opening = settings.opening(started)["settings"]
        settings.remember(started, {"memory": opening | {"offload": "disk"}})
        started.page_state.flush()
        return opening["preset"], opening["offload"]

    assert [opened_with(), opened_with()] == [("8gb", "auto"), ("8gb", "disk")]
    assert [opened_with(preset="6gb"), opened_with(preset="6gb")] == [("6gb", "auto"), ("6gb", "disk")]


@pytest.mark.parametrize(
    ("model", "message", "worded"),
    [
        (T2V, 'Or set "lightning_loras" to true.', "Or switch on “Add the Lightning LoRAs”."),
        (T2V, 'The field "shots.1.prompt" is empty.', "“Shot 2, Prompt” is empty."),
        (T2V, "Use wan22-ti2v-5b, or raise it (--budget).", f"Use {MODELS[FIVE_B]}, or raise it."),
        (
            T2V,
            'For a film of that length, set "frames" to 81 and "shots" to [{}, {}].',
            "For a film of that length, make it several shots.",
        ),
        (T2V, "That downloads 9.7 GB: High-Q4_K_M.gguf, vae.safetensors.", "That downloads 9.7 GB."),
        (T2V, "its denoise_high phase needs more", "its step “Denoising, high noise” needs more"),
        (T2V, 'Add an "image" for text_encoder.', "Add a “First frame” for “Text encoder”."),
        (T2V, "a/text_encoder, text_encoder.gguf, my_lora", "a/text_encoder, text_encoder.gguf, my_lora"),
        ("starter", "starter was trained on this.", f"{MODELS['starter']} was trained on this."),
        (T2V, "It cannot be read as a video (moov atom not found).", "It cannot be read as a video."),
        (T2V, "HOME/outputs/000012/video.mp4 does not exist.", "The result of job 12 does not exist."),
        (T2V, "HOME/inputs/forms/0123abcd/my photo.png is damaged.", "my photo.png is damaged."),
        ("yue2-3b", 'Or leave "abc" and "abc_path" out.', "Or leave “Score in ABC notation” and “Score file” empty."),
    ],
)
def test_messages_use_the_pages_own_labels(model, message, worded, tmp_path):
    assert Words(model, tmp_path).of(message.replace("HOME", str(tmp_path))) == worded


def test_a_shots_wrong_file_is_shown_at_its_control(studio, tmp_path):
    (song := tmp_path / "song.flac").write_text("not a picture")
    draft = Draft(tab="video", model="starter", fields={"prompt": "a fox", "shots": [{}, {"image": str(song)}]})
    assert asking.verdict(studio, draft, EIGHT_GB)["at"] == "shots.1.image"


def test_what_is_lossy_is_said_in_plain_words(studio):
    fields = {"model": T2V, "prompt": "a fox", "recipe": "official", "speed": "draft"}
    lossy = studio.plan(fields, MemoryOptions("8gb")).plan.lossy
    assert "transformer weights in Q4_K and Q6_K" in lossy
    [note] = Words(T2V, studio.home.root).notes([], lossy)
    assert note.startswith(
        "Not exact: the model is compressed to about a quarter of its size; "
        "the text encoder is compressed to about half of its size; "
    )
    assert note.count("for speed") == 3
    assert not re.search("Q4|fp8|passes|matrix|attention", note)


def test_numbers_are_read_and_written_as_people_do():
    assert [split_list(typed) for typed in ("1,3,5", "1, 3", "2,5 3;4", "[1, 2]")] == [
        ["1", "3", "5"],
        ["1", "3"],
        ["2,5", "3", "4"],
        ["1", "2"],
    ]
    assert [time_text(seconds) for seconds in (420, 2437.3 * 3600)] == ["7 min", "102 days"]


def test_search_ignores_accents_negative_prompts_and_parts_of_numbers(studio):
    wanted = add_job(studio, "Éléphant no. 7", "cancelled", seed=1234)
    add_job(studio, "a fox", "cancelled", negative_prompt="elephant", seed=7123, steps=7)
    for search, found in {"éléphant": [wanted], "7": [wanted], "1234": [wanted], "123": [], "%": []}.items():
        assert [job.id for job in studio.queue.ended(Filter(search))] == found
