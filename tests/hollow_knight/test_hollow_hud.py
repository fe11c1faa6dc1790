"""Reading the HUD, on pictures drawn here and on real ones."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

import dqn_hollow_knight as hk

SIZES = [(1280, 720), (1920, 1080), (2560, 1440)]
SUNLIT = (235, 185, 140)
NOISE = np.random.default_rng(0).integers(-15, 15, (720, 1280, 1), np.int16)


def scene(masks=9, total=9, backdrop=(40, 50, 70)):
    picture = Image.fromarray((NOISE + np.int16(backdrop)).clip(0, 255).astype(np.uint8))
    pen = ImageDraw.Draw(picture)
    for slot in range(total):
        x = 190.5 + 38.85 * slot
        pen.ellipse((x - 10, 60, x + 10, 87), (215, 195, 205) if slot < masks else (28, 30, 50))
        for eye in (x - 4, x + 4):
            pen.ellipse((eye - 2, 75, eye + 2, 82), (15, 10, 20))
    return picture


def with_bar(picture, share, skin):
    frame, edge = np.array(picture), round(640 * share)
    bar = frame[687:705, 320:960]
    if skin == "stock":
        bar //= 2
        bar[:, :edge] = np.linspace((96, 0, 5), (54, 12, 28), 640)[:edge]
    else:
        bar[:], bar[:, :edge] = 255, 0
    return Image.fromarray(frame)


def read(picture, total=9, size=None, **options):
    return hk.read_hud(np.asarray(picture.resize(size or picture.size)), total, **options)


@pytest.mark.parametrize("size", [(640, 360), (1366, 768), (2560, 1440)])
def test_every_count_of_masks_at_every_size(size):
    for total, masks in [(5, 0), (5, 5), (9, 1), (9, 6), (11, 10), (11, 11)]:
        assert read(scene(masks, total), total, size) == (masks, None)


def test_scenery_glints_and_flat_screens_are_no_hud():
    for backdrop in (SUNLIT, (200, 200, 205)):
        assert read(scene(8, 8, backdrop), total=11).masks == 8
    for colour in ("black", "white", "grey", (75, 6, 16), (96, 0, 5)):
        assert read(Image.new("RGB", (1280, 720), colour)) == (0, None)
    picture = scene(masks=4)
    ImageDraw.Draw(picture).ellipse((410, 55, 440, 85), "white")
    assert read(picture).masks == 4


@pytest.mark.parametrize("strength", [0.2, 0.5, 0.8])
def test_a_flash_changes_no_count_and_invents_no_damage(strength):
    for skin in ("stock", "plain"):
        picture = with_bar(scene(masks=4), 0.6, skin)
        hud = read(Image.blend(picture, Image.new("RGB", picture.size, "white"), strength))
        assert hud.masks == 4
        assert hud.boss is None or hud.boss == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize("skin", ["stock", "plain"])
@pytest.mark.parametrize("backdrop", [(0, 0, 0), (40, 50, 70), SUNLIT, (200, 60, 60)])
def test_the_bar_in_both_skins(skin, backdrop):
    picture = scene(backdrop=backdrop)
    for share in (0.01, 0.37, 0.99):
        assert read(with_bar(picture, share, skin)).boss == pytest.approx(share, abs=0.005)


@pytest.mark.parametrize("size", [3, 10, 40])
def test_a_white_speck_on_a_black_floor_is_no_bar(size):
    """Only a larger patch that lies just where the bar ends can pass for one."""
    for x in [330, 640, *range(900, 975, 4)]:
        for y in (688, 693, 698):
            speck, frame = Image.new("L", (1280, 720)), (720, 1280, 3)
            ImageDraw.Draw(speck).circle((x, y), size / 2, 255)
            if size <= 10 or not speck.getpixel((955, 693)):
                assert hk.read_bar(np.broadcast_to(np.asarray(speck)[..., None], frame)) is None


def test_an_offset_moves_the_masks_and_not_the_bar():
    shifted = Image.fromarray(np.roll(scene(), (13, -12), axis=(0, 1)))
    picture = with_bar(shifted, 0.5, "stock")
    assert read(picture) == (0, 0.5)
    assert read(picture, offset=(-12, 13)) == (9, 0.5)


@pytest.fixture
def calibrate(tmp_path, monkeypatch):
    def run(picture, *flags):
        picture.save("shot.bmp")  # which is quicker to write than a PNG
        hk.main(["--calibrate", "shot.bmp", *flags])

    monkeypatch.chdir(tmp_path)
    return run


def flat(masks):
    return Image.fromarray(hk.scenery("fight", masks, 9))


def test_calibration_draws_its_reading_and_the_agents_view(calibrate, capsys):
    picture = with_bar(flat(7).resize((1280, 720), Image.NEAREST), 0.5, "plain")
    calibrate(picture.crop((0, -31, 1280, 720)).convert("RGBA"))  # with a title bar
    assert "Masks: 7 of 9. Boss bar: 0.5." in capsys.readouterr().out
    drawn = Image.open("calibration.png")
    assert [drawn.getpixel((x, 69)) for x in (190, 501)] == [(0, 255, 0), (255, 0, 0)]
    view = np.asarray(drawn.crop((0, 720, 1280, 1440)).resize((76, 43), Image.NEAREST))
    seen = hk.observe(np.asarray(picture)).transpose(1, 2, 0)
    assert np.array_equal(view[2:-2, 2:-2], seen[2:-2, 2:-2])


@pytest.mark.parametrize("masks", [0, 5])
def test_calibration_fails_on_a_wrong_count(masks, calibrate, capsys, monkeypatch):
    monkeypatch.setattr(hk, "draw_calibration", lambda *_: flat(0), raising=False)
    with pytest.raises(SystemExit, match="2"):
        calibrate(flat(masks))
    assert "--hud-offset" in capsys.readouterr().err and Image.open("calibration.png")


def test_calibration_refuses_what_is_no_screenshot(calibrate, tmp_path, capsys):
    (tmp_path / "text.png").write_text("not a picture")
    for name in ("missing.png", "text.png", "calibration.png"):
        with pytest.raises(SystemExit, match="2"):
            hk.main(["--calibrate", name])
        assert name in capsys.readouterr().err


@pytest.fixture(scope="module")
def screens(real_data):
    """Each screen's client area and its labels, by name."""
    folder, found = real_data / "hollow_knight/screens", {}
    for truth in json.loads((folder / "truth.json").read_text()):
        picture = Image.open(folder / truth["file"]).convert("RGB")
        x, y, width, height = truth["client_rect_xywh"] or (0, 0, *picture.size)
        found[truth["file"][:-4]] = picture.crop((x, y, x + width, y + height)), truth
    return found


def recorded_fight(path):
    with np.load(path) as fight:
        for grey, masks in zip(fight["frames"], fight["masks"], strict=True):
            frame = np.zeros((720, 1280, 1), np.uint8)
            frame[4:676, 133:1153, 0] = Image.fromarray(grey).resize((1020, 672), Image.BILINEAR)
            yield np.broadcast_to(frame, (720, 1280, 3)), masks


@pytest.mark.parametrize("size", SIZES)
def test_real_screens(screens, size):
    played = [screen for name, screen in screens.items() if name.startswith(("b", "h"))]
    played = [(picture, truth) for picture, truth in played if truth["client_rect_xywh"]]
    assert len(played) == 6
    for picture, truth in played:
        hud = read(picture, truth["total_masks"], size)
        assert hud.masks == read(picture, 11, size).masks == truth["full_masks"], truth["file"]
        assert hud.boss == pytest.approx(truth["boss_bar_fraction"], abs=0.005), truth["file"]
        assert not hk.shows_loading(np.asarray(picture))
    wounded = np.asarray(screens["hornet_5of8_720p"][0])
    assert hk.masks_are_empty(wounded, 3, offset=(194, 0))  # its last three slots
    assert not hk.masks_are_empty(wounded, 3, offset=(311, 0))  # the scenery beyond them
    assert read(screens["worldmap_nohud_1080p"][0], 9, size) == (0, None)
    assert read(screens["hornet_9of9_216p"][0], 9, size, offset=(-7, 7)).masks == 9
    menus = [name for name, (x, _) in screens.items() if hk.read_menu(np.asarray(x)) is not None]
    assert set(menus) <= {"difficulty_menu_crop"}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("line", [0, 1, 2])
def test_the_real_menu_on_any_line_with_or_without_medals(screens, size, line):
    menu = screens["difficulty_menu_crop"][0].copy()
    arrow = menu.crop((1065, 200, 1103, 234))
    menu.paste("black", (1065, 200, 1103, 234))
    menu.paste(arrow, (1065, 200 + 68 * line))
    new_player = menu.copy()
    new_player.paste("black", (760, 195, 815, 380))  # no medals
    new_player.paste("black", (820, 340, 890, 368))  # and the last line is locked
    for picture in (menu, new_player):
        for dx, dy in [(0, 0), (-6, 6), (6, -6)]:
            client_area = picture.crop((52 + dx, -85 + dy, 1228 + dx, 577 + dy)).resize(size)
            assert hk.read_menu(np.asarray(client_area)) == line


def test_recorded_fights_give_their_true_hits_and_no_others(real_data):
    right = []
    for path in (real_data / "hollow_knight/fights").glob("*.npz"):
        referee, taken = hk.Referee(9), 0
        for frame, masks in recorded_fight(path):
            hud = hk.read_hud(frame, 11)
            right.append(hud == (masks, None))
            reward = referee.judge(hud)
            taken -= reward / 2
            assert reward <= 0 and taken <= 9 - masks
        assert taken == 8  # a recording ends at the first frame of death
    assert right == [True] * 545


def test_the_stock_bar_over_real_frames(screens, real_data):
    folder = real_data / "hollow_knight/boss_bar"
    back, fill, outline = (
        Image.open(folder / f"boss{layer}.png").convert("RGBA") for layer in ("bg", "fg", "ol")
    )
    for share in (0.01, 0.1, 0.33, 0.5, 0.8, 0.98, 1):
        bar = Image.new("RGBA", outline.size)
        bar.alpha_composite(back, (3, 0))
        bar.alpha_composite(fill.crop((0, 0, round(960 * share), 27)), (3, 0))
        bar.alpha_composite(outline)
        for name, (picture, _) in screens.items():
            for scale in (2 / 3, 1):
                frame = picture.resize((round(1920 * scale), round(1080 * scale)), Image.NEAREST)
                scaled = bar.resize((round(966 * scale), round(27 * scale)))
                frame.paste(scaled, (round(477 * scale), round(1030.5 * scale)), scaled)
                assert read(frame).boss == pytest.approx(share, abs=0.02), (name, scale)
