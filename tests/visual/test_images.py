"""Images in the record, at servers, before judges and as states."""

import io
import json
import pickle

import pytest
from PIL import Image, ImageDraw

import perstep
from perstep.core import media
from perstep.core.episode import Tokens, text_of
from perstep.core.media import Patch
from perstep.models.usage import rough_tokens
from perstep.viewer.present import transcript

from helpers import advantages, play, scripted
from seeing import Gallery, picture, shown, url
from servers import FakeServer


def patches(seed, offsets=range(3)):
    return tuple(Patch(url(seed), offset, 9) for offset in offsets)


def test_pictures_and_their_words_become_one_message():
    env = scripted(([picture(0), "Which?"], {}), (["a", picture(1), "b"], 1, True, False, {}))
    [episode] = play(env)
    assert episode.messages == [shown(0, "Which?")]
    assert episode.steps[0].observation == [shown("a", 1, "b")]
    assert text_of(episode.messages) == f"{media.mention(url(0))}\nWhich?"


def test_equal_pixels_are_one_image_whatever_their_mode_or_metadata():
    tagged = picture(0).convert("RGBA")
    tagged.info["icc_profile"] = b"x"
    assert media.embedded(tagged) == url(0) != url(1)
    assert media.opened(media.embedded(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255,) * 3
    assert media.opened(media.embedded(Image.new("I;16", (2, 2), 257 * 9))).getpixel((0, 0))[0] == 9


def test_a_photo_is_turned_as_its_camera_says():
    (exif := Image.Exif())[0x0112] = 6
    picture(0).save(file := io.BytesIO(), "JPEG", exif=exif)
    assert media.opened(file.getvalue()).size == (20, 24)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://example.com/a.png", "nothing is fetched"),
        ("data:image/png;base64,AAAA", "no PNG, JPEG"),
        ("data:image/png;base64,??", "cannot read an image"),
        (url(0)[:-40], "cannot read an image"),
    ],
)
def test_a_bad_image_is_named(source, cause):
    with pytest.raises(perstep.InputError, match=cause):
        media.opened(source)


def test_a_huge_image_is_refused_before_it_is_decoded():
    Image.new("1", (5000, 5000)).save(file := io.BytesIO(), "PNG")
    with pytest.raises(perstep.InputError, match="over 16,777,216 pixels"):
        media.opened(file.getvalue())


@pytest.mark.parametrize(
    "context",
    [
        (1, *patches(0), 2),
        (*patches(0), *patches(0), *patches(1)),
        (*patches(0, [0]), *patches(0, [2]), 5),
    ],
)
def test_ids_stay_plain_in_the_record_and_keyed_on_the_engine(context):
    tokens = Tokens.of(context, (4,))
    assert min(tokens.context) >= 0
    assert tokens.keyed() == (context, (4,))
    assert [getattr(t, "url", 0) for t in pickle.loads(pickle.dumps(context))] == [
        getattr(t, "url", 0) for t in context
    ]


def test_a_line_holds_each_image_once_and_reads_back_whole(tmp_path):
    contexts = [(1, *patches(0)), (1, *patches(0), 4, *patches(1)), (1, *patches(2))]
    steps = [
        perstep.Step(observation=[shown(0, n)], tokens=Tokens.of(context, (4,)))
        for n, context in enumerate(contexts, 1)
    ]
    episode = perstep.Episode(messages=[shown(0)], steps=steps, meta={"media": {"mine": 1}})
    perstep.write([episode], log := tmp_path / "log.jsonl")
    assert [log.read_text().count(url(n)) for n in range(4)] == [1] * 4
    assert [len(s["tokens"]["media"]) for s in json.loads(log.read_text())["steps"]] == [1, 1, 1]
    assert perstep.read(log) == [episode]
    assert transcript(perstep.read(log)[0])["opening"][0]["images"] == [url(0)]
    log.write_text(log.read_text().replace(url(0), url(5)))
    with pytest.raises(perstep.InputError, match=r"line 1.* is not the hash"):
        perstep.read(log)


def test_a_users_own_media_key_is_kept(tmp_path):
    (log := tmp_path / "log.jsonl").write_text('{"steps": [], "media": {"a": "b"}}')
    assert perstep.read(log)[0].meta == {"media": {"a": "b"}}


def test_a_servers_policy_is_sent_the_images():
    with FakeServer("left") as server:
        [episode] = perstep.run(env=Gallery, model=server.url, tasks=1)
    sent = server.requests[-1]["messages"]
    assert [message["role"] for message in sent] == ["user", "assistant", "user"]
    seen = media.images_in(*episode.messages, *episode.steps[0].observation)
    assert list(media.images_in(*sent)) == list(seen)


def test_an_image_is_not_counted_as_its_bytes():
    assert rough_tokens(json.dumps(shown(0))) == pytest.approx(1000, abs=60)


@pytest.mark.parametrize(("most", "seeds"), [(8, [0, 1, 2, 3]), (2, [0, 3]), (1, [3]), (0, [])])
def test_a_judge_sees_the_first_image_and_the_latest(most, seeds, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    steps = [{"action": "go", "observation": [shown(n)]} for n in (1, 2, 3)]
    episode = perstep.Episode(messages=[shown(0, "Look.")], steps=steps, outcome=0)
    with FakeServer("{}") as server:
        perstep.judge([episode], "hindsight", model=server.url, judge_images=most)
    [asked] = server.requests[0]["messages"]
    assert list(media.images_in(asked)) == list(map(url, seeds))
    assert text_of(asked).count("[image, not shown]") == 4 - len(seeds)
    assert ("judge_images" in caplog.text, "not shown" in caplog.text) == (0 < most < 4, not most)


def test_states_that_look_alike_are_compared():
    def screen(colour, dot):
        ImageDraw.Draw(image := Image.new("RGB", (256, 256), colour)).circle(dot, 3, "magenta")
        return {"role": "user", "content": [media.part_of(media.embedded(image))]}

    def trial(colour, dot, outcome):
        steps = [{"state": str(dot), "observation": [screen(colour, dot)]}, {}]
        return perstep.Episode(steps=steps, outcome=outcome, group="g")

    log = [trial("white", (9, 9), 1), trial("white", (99, 50), 0), trial("gray", (9, 8), 1)]
    exact, alike = (advantages(log, "gigpo", state_key=key) for key in ("observation", "visual"))
    assert alike[0][1] > exact[0][1]
    assert alike[1][1] < exact[1][1]
    assert alike[2] == exact[2]
    assert advantages(log, "gigpo", state_key="visual@1") == exact
