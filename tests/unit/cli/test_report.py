import pytest

from tests.unit.cli.api_server import job
from tests.unit.report import runs


@pytest.fixture(autouse=True)
def folder(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.put("resilienttrainingjobs", job(status=runs.small()[0].status))
    return tmp_path


def put_history(server, owner):
    metadata = {"name": "gpt", "namespace": "default", "ownerReferences": [{"uid": owner}]}
    server.put("traininghistories", {"metadata": metadata, "history": runs.small()[1].to_json()})


def test_it_writes_the_page_and_says_where(rtj, server, folder):
    put_history(server, "uid-gpt")
    assert rtj("report", "rtj/gpt") == (0, f"Wrote {folder}/gpt-report.html\n", "")
    assert "Steps over time" in (folder / "gpt-report.html").read_text()


def test_the_history_of_an_earlier_job_of_that_name_is_not_used(rtj, server):
    put_history(server, "uid-of-another")
    code, page, _ = rtj("report", "gpt", "--file", "-")
    assert (code, page.startswith("<!doctype html>"), page.endswith("</html>")) == (0, True, True)
    assert "No history of this job" in page
    assert "Steps over time" not in page


def test_a_user_who_may_not_read_histories_gets_a_report_from_the_status(rtj, server):
    server.answers["/traininghistories/gpt"] = 403, {"message": "forbidden"}
    assert "3 incidents" in rtj("report", "gpt", "--file", "-").out


@pytest.mark.parametrize(("given", "written"), [("out/a.html", "out/a.html"), ("out", "out/gpt-report.html")])
def test_file_names_a_file_or_a_folder(rtj, folder, given, written):
    (folder / "out").mkdir()
    assert rtj("report", "gpt", "--file", given).out == f"Wrote {folder / written}\n"
    assert (folder / written).stat().st_size


def test_an_unwritable_path_gets_a_one_line_error(rtj):
    sentence = "gone/gpt-report.html can't be written (No such file or directory): name another place with --file.\n"
    assert rtj("report", "gpt", "--file", "gone/") == (1, "", sentence)


def test_a_missing_job_leaves_no_file(rtj, folder):
    assert rtj("report", "gtp").code == 1
    assert not list(folder.glob("*.html"))
