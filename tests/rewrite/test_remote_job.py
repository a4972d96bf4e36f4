"""`recaption rewrite --openai_urls`."""

import subprocess
import sys

import pytest

from tests.fake_server import MODEL, error
from tests.fakes import Folder, run_command

KEY = "sk-0123456789"


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path)
    folder.model = MODEL
    folder.write(12)
    return folder


def test_a_job_needs_no_torch_and_stores_no_key(folder, serve, monkeypatch):
    servers = serve(key=KEY), serve()
    monkeypatch.setenv("RECAPTION_API_KEYS", f"{KEY}\nNONE")
    code = "import sys, recaption.cli as c; print(c.main(), {'torch', 'transformers'} & set(sys.modules))"
    args = folder.rewrite_args("--openai_urls", *(each.url for each in servers))
    done = subprocess.run([sys.executable, "-W", "error", "-c", code, *args], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "0 set()"
    assert all(line.startswith("recaption: ") for line in done.stderr.splitlines())
    assert folder.column() == folder.expected()
    assert all(each.asked for each in servers)
    assert KEY not in done.stdout + done.stderr + str(folder.files())


def test_an_outage_leaves_rows_pending_and_other_servers_finish_them(folder, serve):
    dying = serve(lambda seen: error(500) if len(dying.asked) > 5 else None)
    outcome = folder.rewrite("--openai_urls", dying.url, "--max_concurrency", 1, "--server-wait", 0)
    assert (outcome.code, folder.counts()) == (75, (5, 0, 7))
    assert "no server has answered" in outcome.errors[0]
    fresh = serve()
    assert folder.rewrite("--openai-urls", fresh.url).code == 0
    assert (folder.column(), len(fresh.asked)) == (folder.expected(), 7)
    fresh.stop()
    assert folder.rewrite("--openai_urls", fresh.url).code == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api_keys", "wrong"], "refused the API key"),
        (["--api_keys", KEY, "--model", "other"], f"does not serve --model other, but {MODEL}"),
        (["--api_keys", KEY, KEY], "one key a URL"),
        (["--num-beams", 2], "cannot search with 2 beams"),
    ],
)
def test_a_mistake_gets_one_line_and_fixes_no_settings(folder, serve, flags, cause):
    outcome = folder.rewrite("--openai_urls", serve(key=KEY).url, *flags)
    assert outcome.code == 2
    [line] = outcome.errors
    assert cause in line
    assert KEY not in outcome.err
    assert run_command("status", "--data_path", folder.path).code != 0
    assert not folder.column()


def test_flags_of_the_other_kind_of_engine_are_not_passed_over(folder, serve):
    assert "--api_keys needs --openai_urls" in folder.rewrite("--api_keys", KEY).errors[0]
    outcome = folder.rewrite("--openai_urls", serve().url, "--precision", "w4a8kv4", "--preview", 1)
    assert "this is ignored: --precision\n" in outcome.err
    assert "\nuser: Caption 0 of a.json\n" in outcome.out
