import runpy
from pathlib import Path
from xml.etree import ElementTree

CHARTS = runpy.run_path(str(Path(__file__).parents[2] / "bench/charts.py"))
TABLE = CHARTS["table_under"]("## H100")


def test_the_chart_shows_the_table():
    texts = [text.text for text in ElementTree.parse(CHARTS["DOCS"] / "speed.svg").iterfind(".//{*}text")]
    assert [text for text in texts if " against " in text] == CHARTS["speed_labels"](TABLE)


def test_ratios_follow_from_their_rows():
    number = CHARTS["number"]
    assert TABLE
    for row in TABLE:
        assert abs(number(row["Quern"]) / number(row["llama.cpp"]) - number(row["Ratio"])) < 0.01, row
