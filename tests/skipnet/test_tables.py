import csv
import io
from itertools import starmap
from zipfile import ZipFile

import openpyxl
import pytest
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st

from runkit.errors import UserError
from skipnet.tables import load_table, read_table, read_utf8_or_windows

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


NAMES = ["student id", "full text", "score"]
CELLS = st.text("ab Z09.,;|\t\n\"'é£“”€", max_size=12)


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(
    cells=st.lists(st.tuples(CELLS, st.integers(0, 60)), min_size=1, max_size=5),
    form=st.sampled_from([*",;|\t", "xlsx"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    joint=st.sampled_from(" _-"),
    title=st.sampled_from([[], [["Term 1"]], [["Score", "Unit 4 test"]]]),
    blanks=st.lists(st.tuples(st.integers(0, 7), st.sampled_from([[], [""] * 3])), max_size=3),
)
def test_however_a_table_is_saved_it_reads_as_the_clean_one(
    tmp_path_factory, cells, form, encoding, line_end, quoting, case, joint, title, blanks
):
    clean = [
        [f"S{n}", f"It rained {text} all day long.", str(score)]
        for n, (text, score) in enumerate(cells)
    ]
    rows = [*title, [case(name).replace(" ", joint) for name in NAMES], *clean]
    for place, blank in blanks:
        rows.insert(place, blank)
    folder = tmp_path_factory.getbasetemp()
    if form == "xlsx":
        path = saved(folder, ".xlsx", rows)
    else:
        csv.writer(text := io.StringIO(), delimiter=form, quoting=quoting).writerows(rows)
        lines = text.getvalue().replace("\r\n", "\n").replace("\n", line_end)
        (path := folder / "a.txt").write_bytes(lines.encode(encoding))
    table = load_table(path, [[name] for name in NAMES], read=read_utf8_or_windows)
    assert [list(row) for row in zip(*map(table.column, NAMES), strict=True)] == clean


def test_an_open_quote_in_a_tsv_swallows_no_rows_but_a_quoted_cell_may_span_lines(tmp_path):
    path = tmp_path / "a.tsv"
    assert read(path, 'label\ttext\n0\t"Open\n1\tclosed"\n') == [('"Open', "0"), ('closed"', "1")]
    assert read(path, 'label\ttext\n0\t"Two\nlines"\n') == [("Two\nlines", "0")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "review,label\na,b\n", "has no column named text, only review, label"),
        ("a.csv", "text,label,Text\na,b,c\n", "more than one column 'text'"),
        ("a.csv", "text,label\na,b\nwell, yes,b\n", "line 3: has 3 cells"),
        ("a.csv", 'text,label\n"open,b\nc,d\n', "line 2: .* quote"),
        ("a.csv", "text,label\ncafé,b\n".encode("cp1252"), "line 2: not UTF-8; save it"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}\n', "line 2: has no column 'label'"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "not JSON"),
    ],
)
def test_what_is_ambiguous_is_named(name, text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, text)


ESSAYS = [
    "The dog ran home through the rain.",
    "We all went to the sea in July.",
    "It was a very long day.",
]
NEEDS = [["essay", "text", "answer", "response"]]


def saved(folder, suffix, rows):
    path = folder / f"a{suffix}"
    if suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",").writerows(rows)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
@pytest.mark.parametrize("ids", [["1", "2", "3"], ["S1", "S2", "S3"], ["Ann", "Bo", "Cy"]])
@pytest.mark.parametrize(
    "titles",
    [
        [["Answer", "Unit 4 test"]],
        [["Essay"], []],
        [["Text", "Macbeth", "Year 9"], ["Response", "written"], []],
    ],
)
def test_a_title_that_holds_a_columns_name_is_not_the_header(titles, ids, suffix, tmp_path):
    path = saved(tmp_path, suffix, [*titles, ["id", "essay"], *zip(ids, ESSAYS, strict=True)])
    table = load_table(path, NEEDS)
    assert (table.column("id"), table.column("essay")) == (ids, ESSAYS)


@pytest.mark.parametrize("separator", "\t;|")
def test_a_title_may_split_at_another_separator(separator, tmp_path):
    rows = "".join(f"{n}{separator}Well, {essay}\n" for n, essay in enumerate(ESSAYS))
    (path := tmp_path / "a.csv").write_text(f"Answer, Unit 4\nid{separator}essay\n{rows}")
    assert load_table(path, NEEDS).column("id") == ["0", "1", "2"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
@pytest.mark.parametrize(
    "rows",
    [
        [["id", "essay"], ["1", "Answer"], ["2", ESSAYS[0]], ["3", ESSAYS[1]]],
        [["id", "essay"], ["1", ESSAYS[0]], ["2", "text"]],
        [["text", "kind"], *([essay, "essay"] for essay in ESSAYS)],
        [["name", "essay"], ["Ann", "My\nanswer\nis, text, no"], ["Bo", ESSAYS[0]]],
        [["essay"], [ESSAYS[0]], ["Answer"], [ESSAYS[1]]],
    ],
)
def test_a_row_of_data_that_holds_a_columns_name_is_not_the_header(rows, suffix, tmp_path):
    table = load_table(saved(tmp_path, suffix, rows), NEEDS)
    assert [table.names, *table.rows] == rows


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    "rows",
    [
        [["Unit four", "Answer"], ["name", "essay"], ["Ann", ESSAYS[0]], ["Bo", ESSAYS[1]]],
        [["Answer"], ["essay"], *([essay] for essay in ESSAYS)],
        [["Answer", "Unit 4 test"], ["id", "composition"], *enumerate(ESSAYS)],
        [["Answer", "Unit 4 test"], ["name", "composition"], *zip("ABC", ESSAYS, strict=True)],
        [["Answer", "Unit 4 test"], ["id", "essay"]],
    ],
)
def test_two_rows_that_could_be_the_header_are_named(rows, suffix, tmp_path):
    with pytest.raises(UserError, match=r"(line|row)s 1 and 2: either could be the header"):
        load_table(saved(tmp_path, suffix, rows), NEEDS)


@pytest.mark.parametrize(
    ("utf8", "windows"),
    [
        ("Søren Åberg", "£5"),
        ("Zoë", "£5, “café” €6"),
        ("李雷 Дарья", "„süß“ “café…” „groß“"),
        ("", "Søren"),
    ],
)
@pytest.mark.parametrize("between", [b"\n", b" "])
def test_a_stray_byte_changes_no_other_character(utf8, windows, between, tmp_path):
    (path := tmp_path / "a.csv").write_bytes(utf8.encode() + between + windows.encode("cp1252"))
    assert read_utf8_or_windows(path) == utf8 + between.decode() + windows


def test_utf8_that_could_pass_for_windows_is_kept(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("酒\nKɔ\nKɔfi,".encode() + b"\xa35")
    assert read_utf8_or_windows(path) == "酒\nKɔ\nKɔfi,£5"


SHOWN = [
    (52, "0000", "0052"),
    (0, "000", "000"),
    (123456, "0000", "123456"),
    (9876543210987650, "General", "9876543210987650"),
    (1.23456789012345e19, "0", "12345678901234500000"),
    (12345678, "000\\-00\\-0000", "012-34-5678"),
    (52, '"S-"00000;@', "S-00052"),
    (1234, '0000"-24"', "1234-24"),
    (7, '[Red]00"b"', "07b"),
    (2025550123, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "(202) 555-0123"),
    (1234567, "#,##0", "1,234,567"),
    (1.1, "0.00", "1.10"),
    # What would round a mark, scale it or add a unit is left out.
    (2.5, "0", "2.5"),
    (2.25, "0.0", "2.25"),
    (3, '0" pts"', "3"),
    (0.5, "0%", "0.5"),
    (1000, "0.00E+00", "1000"),
    (-3, "00;(00)", "-3"),
    (0.1 + 0.2, "General", "0.3"),
]


def save_xlsx(path):
    book = openpyxl.Workbook()
    sheet = book.create_sheet("Marks")
    sheet["AB2"] = "id"
    for row, (value, code, _) in enumerate(SHOWN, 3):
        sheet.cell(row, 28, value).number_format = code
    book.save(path)


def save_xls(path):
    book = xlwt.Workbook()
    book.add_sheet("Notes")
    (sheet := book.add_sheet("Marks")).write(1, 27, "id")
    for row, (value, code, _) in enumerate(SHOWN, 2):
        sheet.write(row, 27, value, xlwt.easyxf(num_format_str=code))
    book.save(path)


@pytest.mark.parametrize(("name", "save"), [("a.xlsx", save_xlsx), ("a.xls", save_xls)])
def test_a_workbooks_ids_come_out_as_the_sheet_shows_them(name, save, tmp_path):
    save(tmp_path / name)
    assert load_table(tmp_path / name, [["id"]]).column("id") == [shown for *_, shown in SHOWN]


def test_an_ods_files_ids_come_out_as_the_sheet_shows_them(tmp_path):
    def row(value, text, repeats=1):
        kind = f'"float" office:value="{value}"' if value else '"string"'
        return (
            f'<table:table-row table:number-rows-repeated="{repeats}">'
            '<table:table-cell table:number-columns-repeated="2"/>'
            f"<table:table-cell office:value-type={kind}><text:p>{text}</text:p></table:table-cell>"
            "</table:table-row>"
        )

    cells = [(52, "0052", 2), (52, "S-052"), (9876543210987650, "9.87654321098765E+15"), (2.5, "3")]
    spaces = (
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with ZipFile(path := tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {' '.join(spaces)}><office:body><office:spreadsheet>"
            f'<table:table table:name="Marks">{row(None, "id")}{"".join(starmap(row, cells))}'
            "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    expected = ["0052", "0052", "S-052", "9876543210987650", "2.5"]
    assert load_table(path, [["id"]]).column("id") == expected
