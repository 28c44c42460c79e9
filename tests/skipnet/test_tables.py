import pytest

from runkit.errors import UserError
from skipnet.tables import read_table

ROWS = [('She said "no"; twice, too', "bad"), ("Très bien", "good")]
SAVED = {
    "plain.csv": 'text,label\n"She said ""no""; twice, too",bad\nTrès bien,good\n',
    "excel.csv": "\ufeffsep=;\r\nMy reviews\r\n\r\nID;Text ;LABEL;\r\n"
    '1;"She said ""no""; twice, too";bad;\r\n'
    ";;;\r\n2;Très bien;good;\r\n",
    "bare.tsv": 'label\ttext\nbad\tShe said "no"; twice, too\n\ngood\tTrès bien',
    "quoted.txt": '"text"\t"label"\n"She said ""no""; twice, too"\tbad\nTrès bien\tgood\n',
    "lines.jsonl": '{"Text": "She said \\"no\\"; twice, too", "label": "bad"}\n\n'
    '{"label": "good", "text": "Très bien"}\n',
    "list.JSON": '[{"text": "She said \\"no\\"; twice, too", "label": "bad"},\n'
    ' {"text": "Très bien", "label": "good"}]',
}


def read(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return [tuple(row.cells.values()) for row in read_table(path, ["text", "label"])]


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(name, tmp_path):
    assert read(tmp_path / name, SAVED[name]) == ROWS


def test_an_open_quote_in_a_tsv_swallows_no_rows_but_a_quoted_cell_may_span_lines(tmp_path):
    path = tmp_path / "a.tsv"
    assert read(path, 'label\ttext\n0\t"Open\n1\tclosed"\n') == [('"Open', "0"), ('closed"', "1")]
    assert read(path, 'label\ttext\n0\t"Two\nlines"\n') == [("Two\nlines", "0")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "review,label\na,b\n", "no header line has the columns text, label"),
        ("a.csv", "text,label,Text\na,b,c\n", "more than one column 'text'"),
        ("a.csv", "text,label\na,b\nwell, yes,b\n", "line 3: has 3 cells"),
        ("a.csv", 'text,label\n"open,b\nc,d\n', "line 2: .* quote"),
        ("a.csv", "text,label\ncafé,b\n".encode("cp1252"), "save it as UTF-8"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}\n', "line 2: has no column 'label'"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "not JSON"),
    ],
)
def test_what_is_ambiguous_is_named(name, text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, text)
