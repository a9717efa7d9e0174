"""What `simulate` draws: in a terminal, on a page and as an image."""

import os
import re
import signal
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import trustme

from retry_proxy.cli import main
from retry_proxy.simulator.comparison import percent
from tests.support.process import ROOT, cli
from tests.support.terminal import on_terminal

MINIMAL = ROOT / "config" / "minimal.yaml"
BROWNOUT = ("simulate", MINIMAL, "--scenario", "brownout")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_rounding_hides_neither_one_failure_nor_one_success():
    shown = [percent(share) for share in (0, 0.00001, 0.99999, 1)]
    assert shown == ["0.0%", "0.1%", "99.9%", "100.0%"]


def test_a_terminal_gets_colour_and_a_pipe_gets_the_same_text():
    with on_terminal(*BROWNOUT, env=os.environ | {"NO_COLOR": ""}) as (_, screen):
        shown = b"".join(screen).decode()
    assert "\x1b[1mbrownout" in shown
    piped = cli(*BROWNOUT)
    assert (piped.stdout, piped.stderr) == (re.sub(r"\x1b\[\d+m|\r", "", shown), "")
    assert re.search(r"no proxy +\d+\.\d% +1\.00", piped.stdout)


CTRL_C_SOON = """
import signal
from retry_proxy.simulator import run
run.response_to = lambda *_: signal.raise_signal(signal.SIGINT)
"""


def test_ctrl_c_ends_it_without_a_word():
    done = cli("simulate", MINIMAL, prelude=CTRL_C_SOON)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGINT, "", "")


def test_the_page_stands_alone_and_names_stay_text(tmp_path, capsys):
    file, page, image = (tmp_path / name for name in ("<script>&\x1b.yaml", "page", "image"))
    file.write_text("routes: [{name: app, upstream: 'http://app', fallback: {body: stale}}]")
    arguments = ["simulate", str(file), "--compare", str(MINIMAL), "--scenario", "outage"]
    assert main([*arguments, "--svg", str(image)]) == 0
    assert main([*arguments, "--scenario", "lone-blip", "--html", str(page)]) == 0
    assert "\x1b" not in capsys.readouterr().out

    parsed = Page(page.read_text())
    assert not {"script", "link", "img"} & set(parsed.tags)
    assert parsed.links == []
    assert not re.search(r"url\(|@import", parsed.text)
    assert parsed.tags.count("svg") == 2
    for text in (parsed.text, "".join(ElementTree.parse(image).getroot().itertext())):
        assert r"<script>&\x1b.yaml" in text
        assert "Served by the fallback" in text


@pytest.mark.parametrize(
    "flags",
    [
        "--html a.yaml",
        "--svg ./b.yaml",
        "--html soft",
        "--svg hard",
        "--html ca.pem",
        "--html new --svg new",
        "--html new --svg dangling",
    ],
)
def test_no_output_takes_the_place_of_an_input_or_of_the_other(
    tmp_path, monkeypatch, capsys, flags
):
    def contents():
        return {file: file.read_bytes() for file in tmp_path.iterdir() if file.exists()}

    monkeypatch.chdir(tmp_path)
    trustme.CA().cert_pem.write_to_path("ca.pem")
    (tmp_path / "a.yaml").write_text(MINIMAL.read_text())
    (tmp_path / "b.yaml").write_text(
        "upstreams: {a: {urls: https://a, tls: {ca_file: ca.pem}}}\nroutes: {name: a, upstream: a}"
    )
    os.symlink("a.yaml", "soft")
    os.link("b.yaml", "hard")
    os.symlink("new", "dangling")
    before = contents()
    assert main(f"simulate a.yaml --compare b.yaml --scenario lone-blip {flags}".split()) == 2
    assert capsys.readouterr().err.startswith(f"{flags.split()[-2]}: this would overwrite")
    assert contents() == before


def test_in_the_image_success_without_a_proxy_is_zero_just_where_the_shading_is(tmp_path):
    image = tmp_path / "image.svg"
    assert main([*map(str, BROWNOUT), "--svg", str(image)]) == 0
    panel = next(
        each for each in ElementTree.parse(image).getroot() if "Requests that" in _text(each)
    )
    left, top, width, height = (
        float(panel.find("{*}rect").get(name)) for name in ("x", "y", "width", "height")
    )
    line = panel.find("{*}path[@fill='none']").get("d")
    points = [(float(x), float(y)) for x, y in re.findall(r"[ML]([\d.]+) ([\d.]+)", line)]
    assert {y for x, y in points if left + 4 < x < left + width - 4} == {top + height}
    assert {y for x, y in points if not left - 4 < x < left + width + 4} == {top}


def _text(element):
    return "".join(element.itertext())
