"""Files as people save them, through a real server, judged on the pixels that a viewer shows."""

import io

import pytest

from bench.harness.files import Logo, PhoneClip, PhonePhoto
from bench.harness.prompts import Image, Prompt, data_url
from tests.server import client


@pytest.mark.parametrize("file", [PhonePhoto(200, 120), Logo(140, 84), PhoneClip(96, 64)], ids=repr)
def test_a_file_is_served_as_it_is_shown(default_server, judge, file):
    client.check(default_server, judge, Prompt(file, "What is it?"))


def test_a_refusal_reaches_the_client_with_its_cause(default_server):
    page = Image(56, 56)
    page.pixels().save(file := io.BytesIO(), "TIFF", append_images=[page.pixels()] * 2)
    body = Prompt(page).generate_body(1) | {"image_data": [data_url("image/tiff", file.getvalue())]}
    response = default_server.post("/generate", body)
    assert response.status_code == 400
    assert "TIFF of 3 pages" in response.text
