"""Whatever is in a file, its reader gives a result or a RegardError."""

import gzip
import io
import json
import random
import warnings

import numpy as np
import pytest
import soundfile
from damage import ODD, damaged_bytes, damaged_text, damaged_value, refusable, seeds
from hypothesis import given
from PIL import Image
from test_documents_formats import HTML, MARKDOWN, SRT, VTT, translate
from test_files_as_saved import READERS
from test_training_data import objective
from training_data import TRANSLATOR

from regard import spec
from regard.data import labelled
from regard.data.images import read_pixels
from regard.data.recordings import read_sound
from regard.documents.formats import read_document
from regard.documents.glossary import Glossary
from regard.documents.marked import KINDS, Marked
from regard.documents.masking import Masker
from regard.documents.protect import protect
from regard.documents.restoring import restore
from regard.training.recipe import Recipe
from regard.training.split import Split

TABLE = 'Title\r\nid;text;n\r\n1;"A ""b""\r\nc.";2\r\n2; Go {on}. ;\r\n'
PROSE = "Hi {{user}}, <b>3 items</b> are due.\n  - See http://a.b/c, `x` 🙂. “Go!” he said.\n\n你好。Bye\n"
DOCUMENTS = {"text": PROSE, "wrapped": PROSE, "markdown": MARKDOWN, "html": HTML, "srt": SRT, "vtt": VTT, "csv": TABLE}
DOCUMENTS["jsonl"] = '{"n": [1, {"text": 2}], "text": "A \\"b\\"."}\n{"text": null}\n'
CHAT = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@given(seeds)
def test_a_document(seed):
    generator = random.Random(seed)
    for format, sound in DOCUMENTS.items():
        source, column = damaged_text(generator, sound), "text" if format in ("csv", "jsonl") else None
        with refusable():
            output = translate(source, format, lambda text: damaged_text(generator, text), column)
            assert set(output) & set(KINDS) <= set(source)
            if format in ("text", "wrapped", "srt"):  # which have no escapes
                items = read_document(io.StringIO(source, newline=""), format)
                assert "".join(item if isinstance(item, str) else item.content.render() for item in items) == source


@given(seeds)
def test_a_glossary_and_the_sentence_that_it_is_used_on(seed):
    generator = random.Random(seed)
    terms = {damaged_text(generator, "Red Desk"): "", "items": ["Dinge", damaged_text(generator, "Sachen")], "go": "é"}
    with refusable():
        masker = Masker(lambda text: {each for each in text if each > "~"}, Glossary(damaged_value(generator, terms)))
        source = protect(damaged_text(generator, "Red Desk: go, <b>items</b>!"))
        sentence = masker.mask(source)
        restored = restore(sentence, damaged_text(generator, sentence.hinted("")) if sentence.needs_model else "")
        assert isinstance(restored, Marked) and sorted(restored.marks) == sorted(source.marks)


@given(seeds)
def test_a_table_or_json(folder, seed):
    generator = random.Random(seed)
    for read, columns in READERS.values():
        rows = [list(columns), *zip(*columns.values(), strict=True)][generator.randint(0, 1) :]
        objects = damaged_value(generator, [dict(zip(columns, row, strict=True)) for row in rows])
        separator = generator.choice(",;\t|")
        table = damaged_text(generator, "\n".join(map(separator.join, rows))).encode()
        packed = generator.choice([gzip.compress(table), table.decode().encode("utf-16"), table])
        contents = {"a.csv": table, "a.tsv": damaged_bytes(generator, packed), "a.json": json.dumps(objects).encode()}
        name = generator.choice(list(contents))
        (folder / name).write_bytes(contents[name])
        with refusable():
            read(folder / name)


@given(seeds)
def test_training_data_and_its_columns(folder, seed):
    generator = random.Random(seed)
    task = generator.choice(["translation", "lm", "chat", "classification"])
    columns = generator.choice([None, None, "1,2", "2", "3,1", "0,1", "1,1", "text,n", "text", ",", "²,1", "1,2,3,4"])
    for name, text in (
        ("b.csv", TABLE),
        ("b.jsonl", json.dumps(damaged_value(generator, CHAT))),
        ("b.txt", "a O\nb X"),
    ):
        (path := folder / name).write_bytes((text if "json" in name else damaged_text(generator, text)).encode())
        with refusable():
            list(Split(objective(task, data=path, columns=columns, exclude=generator.choice([None, path]))).training())
        with refusable():
            labelled.summarised_texts(path, columns, None)
        with refusable():
            labelled.tagged_sentences(path, None)


@given(seeds)
def test_an_image_or_a_recording(folder, seed):
    generator, picture, recording = random.Random(seed), io.BytesIO(), io.BytesIO()
    Image.linear_gradient("L").resize((9, 7)).save(picture, generator.choice(["PNG", "JPEG", "GIF", "BMP", "TIFF"]))
    soundfile.write(recording, np.zeros(900), 8000, format=generator.choice(["WAV", "FLAC", "AIFF"]))
    (folder / "sound").write_bytes(damaged_bytes(generator, recording.getvalue()))
    with refusable(), warnings.catch_warnings(action="ignore"):
        source = io.BytesIO(damaged_bytes(generator, picture.getvalue()))
        assert read_pixels(source, spec.Patches(4, 2), spec.Picture(4), most_pixels=10**6).shape == (4, 4, 3)
    with refusable():
        assert all(np.isfinite(block).all() for block in read_sound(folder / "sound", 16_000))


@given(seeds)
def test_a_recipe(folder, seed):
    generator, settings = random.Random(seed), {"task": "lm", "out": "run", "data": "a", "exclude": ["b"], "rate": 0.1}
    text = (
        "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items()) + 'base = "c"\n[spec]\nwidth = 8'
    )
    (folder / "run.toml").write_bytes(damaged_text(generator, text).encode())
    with refusable():
        Recipe.of(folder / "run.toml", {}).files()
    with refusable():
        Recipe.of(None, settings | {generator.choice(list(Recipe.__annotations__)): generator.choice(ODD)}).files()


@given(seeds)
def test_the_json_of_a_spec_or_a_usage(seed):
    generator = random.Random(seed)
    usage = spec.Usage(0, (1,), spec.Decoding(stop=("a",), require=(("b",),)), (spec.Task("translation"),))
    for part in (TRANSLATOR, spec.preset("tiny-two-tower"), usage):
        with refusable():
            read = type(part).from_json(damaged_value(generator, part.to_json()))
            assert type(part).from_json(json.loads(json.dumps(read.to_json()))) == read
